/* Recorded sparse networks in the C API. network.h describes each field; the rules of c.h hold here too. */
#ifndef FATOPS_C_NETWORK_H
#define FATOPS_C_NETWORK_H

/* NOLINTBEGIN(modernize-*, readability-identifier-naming): this is C. */
#include "fatops/c.h"

#ifdef __cplusplus
extern "C" {
#endif

/** A graph with its weights on one device. Threads may share it. */
typedef struct fatops_network fatops_network;

/** What a network takes and gives. */
typedef struct fatops_network_info {
  size_t struct_size;
  int32_t dimension;
  int32_t channels;
  int32_t coordinate_dtype; /**< A `fatops_dtype`. int32 stands for int64 too. */
  int32_t maps;
  int32_t outputs;
  int64_t weight_bytes;
} fatops_network_info;

/** Your arrays for one result. A call lowers `sizes[0]` of both to the rows that it wrote, so set it for every frame.
 */
typedef struct fatops_network_output {
  /** [room for its rows, C], or the shape of a dense output. Only a generated map has more rows than the input. */
  fatops_view* features;
  /** Optional, for a result that lies on a map: int32 [room for its rows, 1 + D]. */
  fatops_view* coordinates;
} fatops_network_output;

/** One cloud, or a batch of them, and where its results go. */
typedef struct fatops_frame {
  size_t struct_size;
  const fatops_view* features;
  const fatops_view* coordinates;
  const fatops_network_output* outputs;
  size_t output_count;
  const fatops_view* report; /**< Optional, unless there is a capacity. */
  const int64_t* capacity;   /**< Optional: `capacity_count` numbers, which is 1 or the network's maps. */
  size_t capacity_count;
  const fatops_view* count; /**< Optional, with a capacity. */
} fatops_frame;

/** Reads the file at `path` or, if that is null, the `bytes` at `data`. `info` and `context` may be null. */
FATOPS_C_API fatops_code fatops_load_network(const char* path, const void* data, size_t bytes, fatops_device device,
                                             fatops_network** network, fatops_network_info* info,
                                             const fatops_context* context);

/** Gives `*form` the dtype, device, sizes and strides of an output. Rows that depend on the frame are given as -1. */
FATOPS_C_API fatops_code fatops_describe_network_output(const fatops_network* network, size_t index, fatops_view* form);

/** Runs one frame. `context->allocate` is called several times, and `context->release` for each at the end. */
FATOPS_C_API fatops_code fatops_run_network(const fatops_network* network, const fatops_frame* frame,
                                            const fatops_context* context);

/** Frees a network that no call is using any more. Null is allowed. */
FATOPS_C_API fatops_code fatops_release_network(fatops_network* network);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, readability-identifier-naming) */

#endif
