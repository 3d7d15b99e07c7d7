#include <gtest/gtest.h>

#include "core/variants.h"

namespace fatops::detail {
namespace {

const Variant kFastest{"fastest"};
const Variant kFast{"fast"};

TEST(Refusals, AdmitsAVariantWithNoObstacleAndSaysNothing) {
  Refusals refusals;
  EXPECT_TRUE(refusals.admits(kFastest, nullptr));
  EXPECT_EQ(refusals.text(), "");
}

TEST(Refusals, ListsEachObstacleInOrder) {
  Refusals refusals;
  EXPECT_FALSE(refusals.admits(kFastest, "it needs fp16"));
  EXPECT_FALSE(refusals.admits(kFast, "it needs even widths"));
  EXPECT_EQ(refusals.text(), "; not fastest: it needs fp16; not fast: it needs even widths");
}

}  // namespace
}  // namespace fatops::detail
