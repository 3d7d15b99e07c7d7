/* The C API: list the operators, ask for their results' shapes, and run them. It needs only C99.
 *
 * Every operator is described by a table of named inputs, attributes and outputs, so one loop can bind them all to
 * another language or runtime. The typed C++ header of each operator gives its formula.
 *
 * A struct that starts with `struct_size` may grow at its end. Set that field to the struct's sizeof, and zero the
 * fields that you do not use. The other structs never change.
 */
#ifndef FATOPS_C_H
#define FATOPS_C_H

/* NOLINTBEGIN(modernize-*, performance-enum-size, readability-identifier-naming): this is C. */
#include <stddef.h>
#include <stdint.h>

#define FATOPS_C_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

/** Why a call ended. After any code but `FATOPS_OK`, `fatops_last_error` has a message. */
typedef enum fatops_code {
  FATOPS_OK = 0,
  FATOPS_INVALID_ARGUMENT = 2, /**< Nothing ran. */
  FATOPS_NO_IMAGE = 3,         /**< Nothing ran: there is no driver, or no code for this GPU. */
  FATOPS_OUT_OF_MEMORY = 4,
  FATOPS_RUNTIME_ERROR = 5 /**< CUDA or the system failed. */
} fatops_code;

/** Element types. */
typedef enum fatops_dtype {
  FATOPS_FLOAT16,
  FATOPS_BFLOAT16,
  FATOPS_FLOAT32,
  FATOPS_FLOAT64,
  FATOPS_INT32,
  FATOPS_INT64,
  FATOPS_UINT8
} fatops_dtype;

/** The kinds of device. */
typedef enum fatops_device_kind { FATOPS_CPU, FATOPS_CUDA } fatops_device_kind;

/** Where an array's memory is. */
typedef struct fatops_device {
  int32_t kind;  /**< A `fatops_device_kind`. */
  int32_t index; /**< The CUDA device ordinal; 0 for the CPU. */
} fatops_device;

/** A strided array in your memory, laid out as `fatops::View` is. */
typedef struct fatops_view {
  void* data;
  int32_t dtype; /**< A `fatops_dtype`. */
  fatops_device device;
  int32_t rank; /**< At most 8, or -1 for an optional operand that is absent. */
  int64_t sizes[8];
  int64_t strides[8]; /**< In elements. */
} fatops_view;

/** What an operand holds. */
typedef enum fatops_operand_kind {
  FATOPS_FLOATS,  /**< Any floating-point dtype, on the first input's device. */
  FATOPS_INDICES, /**< Integers or bytes, on the first input's device. */
  FATOPS_NUMBERS, /**< Either of those. */
  FATOPS_TABLE    /**< A few integers, on the first input's device or on the host. */
} fatops_operand_kind;

/** An input or an output of an operator. */
typedef struct fatops_operand {
  const char* name;
  int32_t kind; /**< A `fatops_operand_kind`. */
  int32_t is_optional;
} fatops_operand;

/** The types of attribute. A real is passed as a double, and every other type as an int64_t. */
typedef enum fatops_attribute_type {
  FATOPS_INTEGER,
  FATOPS_REAL,
  FATOPS_BOOLEAN,
  FATOPS_CHOICE, /**< A position in `choices`. */
  FATOPS_DTYPE   /**< A `fatops_dtype`. */
} fatops_attribute_type;

/** An argument of an operator that is not an array. */
typedef struct fatops_attribute {
  const char* name;
  int32_t type; /**< A `fatops_attribute_type`. */
  /** 1 for one value, more for a list of that length, and 0 for a list of any length. A list of a fixed length may be
   * given shorter, if its items can then be repeated equally: a padding of (1, 2) stands for (1, 1, 2, 2). */
  int32_t length;
  double default_value; /**< NaN where the operator works it out from the other arguments. */
  int64_t lowest;       /**< The range of every type but reals. */
  int64_t highest;
  const char* const* choices; /**< The `highest + 1` names of a choice. */
} fatops_attribute;

/** The description of an operator. The library owns it. */
typedef struct fatops_operator {
  size_t struct_size;
  const char* name;
  const char* family;   /**< Operators of one family share their GPU code. */
  int32_t family_index; /**< Its `fatops::Operator`. */
  int32_t follows_tf32; /**< Whether `fatops_context::allow_tf32` makes a difference to it. */
  const fatops_operand* inputs;
  size_t input_count;
  const fatops_attribute* attributes;
  size_t attribute_count;
  const fatops_operand* outputs;
  size_t output_count;
} fatops_operator;

/** An attribute's value: `count` numbers of type int64_t, or double for a real. A count of 0 takes the default. */
typedef struct fatops_value {
  size_t count;
  const void* items;
} fatops_value;

/** The arguments of a call, in the order of its description. Optional ones at the end of each list may be left off. */
typedef struct fatops_arguments {
  size_t struct_size;
  const fatops_view* inputs;
  size_t input_count;
  const fatops_value* attributes;
  size_t attribute_count;
  fatops_view* outputs;
  size_t output_count;
} fatops_arguments;

/** Your resources for one call. */
typedef struct fatops_context {
  size_t struct_size;
  void* stream;          /**< The `cudaStream_t` on which GPU work is queued. */
  int32_t threads;       /**< CPU threads; 0 for every core that the process may use. */
  int32_t deterministic; /**< Asks for bit-repeatable results where the fastest kernel's are not. */
  int32_t allow_tf32;    /**< Lets matrix products round fp32 operands to TF32. */
  /** Gives workspace of any alignment, or null on failure. If this is null the library allocates for itself, and then
   * waits for the stream, which is slow and cannot be captured in a CUDA graph. */
  void* (*allocate)(void* state, fatops_device device, size_t bytes);
  /** Optional. It is called once the work has been queued, so the memory may be reused only in the stream's order. */
  void (*release)(void* state, fatops_device device, void* data);
  void* state; /**< Passed to those two. */
} fatops_context;

/** The operator at `index`, or null past the last one. */
FATOPS_C_API const fatops_operator* fatops_operator_at(size_t index);

/** The operator called `name`, or null if there is none. */
FATOPS_C_API const fatops_operator* fatops_find_operator(const char* name);

/** Gives each output its dtype, device, sizes and strides, and a null `data`. It reads no array. Then allocate the
 * outputs, or set the rank of an optional one to -1. */
FATOPS_C_API fatops_code fatops_infer(const fatops_operator* op, const fatops_arguments* arguments);

/** Makes every check that `fatops_run` would, and runs nothing. Only host tables need to have their `data` yet. */
FATOPS_C_API fatops_code fatops_check(const fatops_operator* op, const fatops_arguments* arguments);

/** Writes the outputs on the CPU, or queues that work on the GPU. `context` may be null. An operator whose result's
 * size depends on the data lowers `sizes[0]` of those outputs to the rows that it wrote. */
FATOPS_C_API fatops_code fatops_run(const fatops_operator* op, const fatops_arguments* arguments,
                                    const fatops_context* context);

/** Writes the name of the compiled code that runs `op` on `device`, such as "sm_90a", "compute_80" or "avx2". */
FATOPS_C_API fatops_code fatops_selected_image(const fatops_operator* op, fatops_device device, char name[16]);

/** The message of this thread's last failed call. */
FATOPS_C_API const char* fatops_last_error(void);

/** The library's version, such as "0.1.0". */
FATOPS_C_API const char* fatops_version(void);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, performance-enum-size, readability-identifier-naming) */

#endif
