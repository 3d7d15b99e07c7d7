// Whatever is wrong with a network's file is named, and nothing is loaded.
#include "network_file.h"

#include <filesystem>
#include <fstream>

#include "support.h"

namespace fatops::tests {
namespace {

Status describe(const std::string& file) {
  NetworkInfo info;
  return describe_network(in_memory(file), &info);
}

std::string replaced(std::string text, const std::string& old_part, const std::string& new_part) {
  return text.replace(text.find(old_part), old_part.size(), new_part);
}

std::string sample_file() { return zero_weights(DType::f32).file(sample_graph(DType::f32)); }

struct Change {
  const char* from;
  const char* to;
  const char* message;
};

TEST(NetworkFile, IsDescribed) {
  NetworkInfo info;
  check(describe_network(in_memory(sample_file()), &info));
  EXPECT_EQ((Sizes{info.dimension, info.channels, info.maps, info.outputs}), (Sizes{3, 3, 3, 3}));
  EXPECT_EQ(info.weight_bytes, 768 + 256 + 1792 + 4096 + 4096 + 512 + 256);
}

TEST(NetworkFile, NamesWhatIsWrongWithTheGraph) {
  const Change changes[] = {
      {"input x", "map x", "line 1 of the graph: the first line, and no other, must be the input"},
      {"dimension=3", "dimension=0", "dimension must be between 1 and 1023, got 0"},
      {"dimension=3", "dimension=3x", "dimension must be integers, got '3x'"},
      {"source=fine cell=2,2,2", "source=coarse cell=2,2,2", "line 3 of the graph: source must name an earlier map"},
      {"cell=2,2,2", "cell=2,2", "cell must have 3 integers, got 2"},
      {"cell=2,2,2", "cell=2,2,-2", "cell must be between 0 and"},
      {"cell=2,2,2", "cell=2,2,2 colour=1", "each attribute must be one that 'map' has, got 'colour'"},
      {"map items", "map fine", "a map must have a new name, got 'fine' again"},
      {"same rows=fine among=fine", "same rows=fine among=points", "among must name a map, got the input's points"},
      {"displacements=0,0,-1,", "displacements=0,-1,", "displacements must be rows of 3 integers, got 20"},
      {"load:x@first", "load:x", "an operand must lie on the rows that the step reads"},
      {"load:x@first", "load:x@same", "an operand's table must have one link from each of the result's rows"},
      {"load:x@first", "relu", "a program must start with a load"},
      {"load:x@first", "load:x@first,add", "a function must have an operand just if it takes one, got 'add'"},
      {"load:x@first", "load:x@first,add:b1", "'b1' must have 1 or 3 channels, got 8"},
      {"load:x@first", "load:x@first,abs,abs,abs,abs,abs,abs,abs,abs", "instructions must number at most 8"},
      {"input=a", "input=x", "input must be a step's result, got the network's input"},
      {"weight=w1", "weight=w2", "weight must be floating-point [7, 3, any], got float32 [7, 8, 8]"},
      {"weight=w1", "weight=w9", "a weight must be a tensor of the file, got 'w9'"},
      {"bias=b1", "bias=b5", "bias must be floating-point [8], got float32 [5]"},
      {"first dtype=F32", "first dtype=F16", "weight must be float16 like the input, got float32"},
      {"residual=b", "residual=a", "the channels of residual must be between 8 and 8, got 3"},
      {"input=d neighbors=up", "input=d neighbors=down", "input must lie on the rows that the step reads"},
      {"inputs=e,c,c", "inputs=e,d", "each input must lie on the rows"},
      {"links=item direction=scatter", "links=item direction=gather", "input must lie on the rows"},
      {"reduction=mean", "reduction=median", "reduction must be one of sum, mean, max, got 'median'"},
      {"first=9 count=3", "first=14 count=3", "count must be between 1 and 2, got 3"},
      {"shape=2,3,64", "shape=2,3,65", "the elements of shape must be between 384 and 384, got 390"},
      {"sizes=2,4,4,4", "sizes=2,2000000,2000000,2000000", "a dense output must have at most 2^40 elements"},
      {"output h", "output j", "an output must be a step's own result and be listed once"},
      {"output h", "output k", "an output must be a step's own result"},
      {"output h", "pointwise m rows=coarse channels=3 dtype=F32 program=load:l", "must have rows, got the dense 'l'"},
      {"\noutput j\noutput h\noutput l", "", "the graph must have an output"}};
  for (const auto& [from, to, message] : changes) {
    const std::string graph = replaced(sample_graph(DType::f32), from, to);
    EXPECT_TRUE(is_rejected(describe(zero_weights(DType::f32).file(graph)), message));
  }
}

TEST(NetworkFile, NamesWhatIsWrongWithTheHeader) {
  const std::string file = sample_file();
  uint64_t length = 0;
  std::memcpy(&length, file.data(), sizeof(length));
  const Change changes[] = {
      {"fatops.sparse.Network", "pt", "the file must be a recorded network"},
      {R"("version":"1")", R"("version":"2")", "format version 1, got '2'. A later version needs a later fatops"},
      {R"("version":"1")", R"("version":"1","version":"1")", "the metadata must have one 'version', got two"},
      {R"("version":"1")", R"("version":[[[[1]]]])", "header must be JSON with '\"' at byte"},
      {R"("version":"1")", R"("version":"\u00")", "header must be JSON with an escape"},
      {R"("b1")", R"("w1")", "the file must have one 'w1', got two"},
      {R"("F32")", R"("F8")", "a dtype must be F16, BF16, F32, F64, I32, I64 or U8, got 'F8'"},
      {"[7,3,8]", "[7,3,9]", "tensor 'w1' of float32 [7, 3, 9] must span 756 bytes"},
      {"[7,3,8]", "[7,-3,8]", "a whole number from 0"},
      {"[7,3,8]", "[4294967296,4294967296,4]", "tensor 'w1' must have at most"},
      {"[7,3,8]", "[7,3,8,1,1,1,1,1,1]", "header must be JSON with ']'"},
      {"[672,704]", "[668,700]", "the tensors must lie end to end"},
      {R"("shape":[8],)", "", "tensor 'b1' must have a dtype, a shape and two data_offsets"}};
  for (const auto& [from, to, message] : changes) {
    EXPECT_TRUE(is_rejected(describe(safetensors(replaced(file.substr(8, length), from, to), file.substr(8 + length))),
                            message));
  }
  EXPECT_TRUE(
      describe(safetensors(replaced(file.substr(8, length), R"("b1":)", R"( "\u00621" : )"), file.substr(8 + length)))
          .ok());
  EXPECT_TRUE(is_rejected(describe(file + "x"), "bytes that its header describes"));
}

TEST(NetworkFile, IsRefusedIfItIsCutShort) {
  const std::string file = sample_file();
  for (size_t size = 0; size < file.size(); size += 7)
    EXPECT_EQ(describe(file.substr(0, size)).code, Code::invalid_argument);
}

TEST(NetworkFile, IsReadFromAPathAndRefusedUnreadIfItIsTooLarge) {
  const std::string path = testing::TempDir() + "fatops-network-" + std::to_string(getpid());
  std::ofstream(path, std::ios::binary) << sample_file();
  EXPECT_EQ(OwnedNetwork(path, Device::cpu()).info().outputs, 3);
  NetworkInfo info;
  std::filesystem::resize_file(path, uintmax_t{17} << 30);  // A hole, which takes no space.
  EXPECT_TRUE(is_rejected(describe_network({path.c_str()}, &info), "the file's size in bytes must be between 8 and"));
  std::filesystem::remove(path);
  EXPECT_TRUE(is_rejected(describe_network({path.c_str()}, &info), "path must name a file that can be read"));
  EXPECT_TRUE(is_rejected(describe_network({testing::TempDir().c_str()}, &info), "path must name a regular file"));
  EXPECT_TRUE(is_rejected(describe_network({}, &info), "file must have a path or data"));
}

}  // namespace
}  // namespace fatops::tests
