/* Calls operators through fatops/c.h, on the CPU. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "fatops/c.h"
#include "fatops/c_network.h"

#define EXPECT(condition) expect(condition, #condition, __LINE__)
#define EXPECT_FAILURE(call, code, words) EXPECT((call) == (code) && strstr(fatops_last_error(), words) != NULL)

static int failures = 0;

static void expect(int holds, const char* condition, int line) {
  if (holds) return;
  fprintf(stderr, "line %d: %s is false; the last error is '%s'\n", line, condition, fatops_last_error());
  ++failures;
}

static fatops_view matrix(void* data, int32_t dtype, int64_t rows, int64_t columns) {
  const fatops_view view = {.data = data, .dtype = dtype, .rank = 2, .sizes = {rows, columns}, .strides = {columns, 1}};
  return view;
}

/* y = gain * relu(x), where x is every other column of `wide`. That makes the operator copy it through workspace. */
enum { ROWS = 128, COLUMNS = 96 };
typedef struct Call {
  const fatops_operator* op;
  float wide[ROWS][2 * COLUMNS], result[ROWS][COLUMNS];
  int64_t relu;
  double gain;
  fatops_view x, y;
  fatops_value attributes[4];
  fatops_arguments arguments;
} Call;

static Call* fresh_call(void) {
  static Call call;
  memset(&call, 0, sizeof call);
  for (int row = 0; row < ROWS; ++row) {
    for (int column = 0; column < 2 * COLUMNS; ++column) call.wide[row][column] = (float)(column - row);
  }
  call.op = fatops_find_operator("bias_act");
  call.relu = 1;
  call.gain = 3;
  call.x = matrix(call.wide, FATOPS_FLOAT32, ROWS, 2 * COLUMNS);
  call.x.sizes[1] = COLUMNS;
  call.x.strides[1] = 2;
  call.y = matrix(call.result, FATOPS_FLOAT32, ROWS, COLUMNS);
  call.attributes[1] = (fatops_value){1, &call.relu};
  call.attributes[3] = (fatops_value){1, &call.gain};
  call.arguments = (fatops_arguments){sizeof(fatops_arguments), &call.x, 1, call.attributes, 4, &call.y, 1};
  return &call;
}

static int is_right(const Call* call) {
  for (int row = 0; row < ROWS; ++row) {
    for (int column = 0; column < COLUMNS; ++column) {
      if (call->result[row][column] != (float)(2 * column > row ? 3 * (2 * column - row) : 0)) return 0;
    }
  }
  return 1;
}

/* An allocator that keeps accounts, and gives an odd address. */
typedef struct Ledger {
  int allocations, releases, refuses;
  char* block;
} Ledger;

static void* allocate(void* state, fatops_device device, size_t bytes) {
  Ledger* ledger = state;
  EXPECT(device.kind == FATOPS_CPU);
  ++ledger->allocations;
  if (ledger->refuses) return NULL;
  ledger->block = malloc(bytes + 1);
  return ledger->block + 1;
}

static void release(void* state, fatops_device device, void* data) {
  Ledger* ledger = state;
  EXPECT(device.kind == FATOPS_CPU && data == ledger->block + 1);
  ++ledger->releases;
  free(ledger->block);
}

static fatops_context context_of(Ledger* ledger) {
  return (fatops_context){
      .struct_size = sizeof(fatops_context), .allocate = allocate, .release = release, .state = ledger};
}

static void test_every_operator_is_found_by_its_name(void) {
  size_t count = 0;
  for (const fatops_operator* op; (op = fatops_operator_at(count)) != NULL; ++count) {
    char image[16] = "";
    EXPECT(op->struct_size == sizeof *op && fatops_find_operator(op->name) == op);
    EXPECT(op->input_count > 0 && !op->inputs[0].is_optional && op->output_count > 0);
    EXPECT(fatops_selected_image(op, (fatops_device){FATOPS_CPU, 0}, image) == FATOPS_OK && image[0] != '\0');
  }
  EXPECT(count > 0 && fatops_find_operator("conv") == NULL && fatops_find_operator(NULL) == NULL);
  EXPECT(strchr(fatops_version(), '.') != NULL);
}

static void test_shapes_and_checks_need_no_data(void) {
  Call* call = fresh_call();
  call->x.data = NULL;
  memset(&call->y, 0xff, sizeof call->y);
  EXPECT(fatops_infer(call->op, &call->arguments) == FATOPS_OK);
  EXPECT(call->y.data == NULL && call->y.dtype == FATOPS_FLOAT32 && call->y.device.kind == FATOPS_CPU);
  EXPECT(call->y.rank == 2 && call->y.sizes[0] == ROWS && call->y.sizes[1] == COLUMNS);
  EXPECT(call->y.strides[0] == COLUMNS && call->y.strides[1] == 1);
  EXPECT(fatops_check(call->op, &call->arguments) == FATOPS_OK);
  EXPECT_FAILURE(fatops_run(call->op, &call->arguments, NULL), FATOPS_INVALID_ARGUMENT, "x must");
  call->y.sizes[1] = 5;
  EXPECT_FAILURE(fatops_check(call->op, &call->arguments), FATOPS_INVALID_ARGUMENT, "y must have");
}

static void test_workspace_comes_from_the_library_or_the_callback(void) {
  Call* call = fresh_call();
  EXPECT(fatops_run(call->op, &call->arguments, NULL) == FATOPS_OK && is_right(call));

  Ledger ledger = {0};
  const fatops_context context = context_of(&ledger);
  call = fresh_call();
  EXPECT(fatops_run(call->op, &call->arguments, &context) == FATOPS_OK && is_right(call));
  EXPECT(ledger.allocations == 1 && ledger.releases == 1);

  ledger.refuses = 1;
  call = fresh_call();
  EXPECT_FAILURE(fatops_run(call->op, &call->arguments, &context), FATOPS_OUT_OF_MEMORY, "allocate must give");
  EXPECT(ledger.allocations == 2 && ledger.releases == 1 && call->result[0][1] == 0);
}

static void test_structs_of_other_versions(void) {
  Ledger ledger = {0};
  fatops_context older = context_of(&ledger);
  older.struct_size = offsetof(fatops_context, allocate);
  Call* call = fresh_call();
  EXPECT(fatops_run(call->op, &call->arguments, &older) == FATOPS_OK && is_right(call));
  EXPECT(ledger.allocations == 0);

  call = fresh_call();
  struct {
    fatops_arguments known;
    int64_t added[4];
  } newer = {call->arguments, {0}};
  newer.known.struct_size = sizeof newer;
  EXPECT(fatops_run(call->op, &newer.known, NULL) == FATOPS_OK && is_right(call));

  older.struct_size = 0;
  EXPECT_FAILURE(fatops_run(call->op, &call->arguments, &older), FATOPS_INVALID_ARGUMENT, "context->struct_size");
  call->arguments.struct_size = offsetof(fatops_arguments, outputs);
  EXPECT_FAILURE(fatops_run(call->op, &call->arguments, NULL), FATOPS_INVALID_ARGUMENT, "arguments->struct_size");
}

#define EXPECT_REFUSAL(mistake, words)                                                            \
  do {                                                                                            \
    Call* call = fresh_call();                                                                    \
    mistake;                                                                                      \
    EXPECT_FAILURE(fatops_run(call->op, &call->arguments, NULL), FATOPS_INVALID_ARGUMENT, words); \
    EXPECT(call->result[0][1] == 0);                                                              \
  } while (0)

static void test_mistakes_are_named_and_nothing_runs(void) {
  const fatops_operator copy = *fatops_find_operator("bias_act");
  EXPECT_REFUSAL(call->op = NULL, "op must come from fatops_find_operator");
  EXPECT_REFUSAL(call->op = &copy, "op must come from fatops_find_operator");
  EXPECT_REFUSAL(call->arguments.inputs = NULL, "inputs must point to 1 items, got null");
  EXPECT_REFUSAL(call->arguments.input_count = 3, "at most 2 inputs, got 3");
  EXPECT_REFUSAL(call->arguments.output_count = 0, "y must");
  EXPECT_REFUSAL(call->x.rank = -1, "x must");
  EXPECT_REFUSAL(call->x.rank = 9, "x must");
  EXPECT_REFUSAL(call->x.sizes[0] = -1, "x must");
  EXPECT_REFUSAL(call->x.dtype = FATOPS_INT32, "x must");
  EXPECT_REFUSAL(call->x.dtype = 99, "x must");
  EXPECT_REFUSAL(call->x.device.kind = call->y.device.kind = 7, "x must");
  EXPECT_REFUSAL(call->y.device.kind = FATOPS_CUDA, "y must be on cpu");
  EXPECT_REFUSAL(call->relu = 99, "act must be between 0 and ");
  EXPECT_REFUSAL(call->attributes[3].count = 2, "gain must have 1 values, got 2");
  EXPECT_REFUSAL(call->attributes[3].items = NULL, "gain must point to");
  EXPECT_FAILURE(fatops_run(fresh_call()->op, NULL, NULL), FATOPS_INVALID_ARGUMENT, "arguments must point to");
}

static void test_a_result_whose_size_depends_on_the_data(void) {
  int32_t points[3][2] = {{0, 5}, {0, 5}, {0, 7}};
  const fatops_operator* op = fatops_find_operator("build_coordinate_map");
  const fatops_view input = matrix(points, FATOPS_INT32, 3, 2);
  fatops_view outputs[4];
  const fatops_arguments arguments = {sizeof arguments, &input, 1, NULL, 0, outputs, 4};
  EXPECT(fatops_infer(op, &arguments) == FATOPS_OK && outputs[0].sizes[0] == 3);
  for (int index = 0; index < 4; ++index) {
    outputs[index].data = calloc((size_t)(outputs[index].sizes[0] * outputs[index].strides[0]), sizeof(int64_t));
  }
  const int32_t distinct[2][2] = {{0, 5}, {0, 7}};
  EXPECT(fatops_run(op, &arguments, NULL) == FATOPS_OK && outputs[0].sizes[0] == 2);
  EXPECT(memcmp(outputs[0].data, distinct, sizeof distinct) == 0);
  for (int index = 0; index < 4; ++index) free(outputs[index].data);
}

static void test_bytes_that_are_no_network_are_refused(void) {
  fatops_network* network = NULL;
  EXPECT(fatops_load_network(NULL, "text", 4, (fatops_device){FATOPS_CPU, 0}, &network, NULL, NULL) ==
         FATOPS_INVALID_ARGUMENT);
  EXPECT(network == NULL && fatops_release_network(network) == FATOPS_OK);
}

int main(void) {
  test_every_operator_is_found_by_its_name();
  test_shapes_and_checks_need_no_data();
  test_workspace_comes_from_the_library_or_the_callback();
  test_structs_of_other_versions();
  test_mistakes_are_named_and_nothing_runs();
  test_a_result_whose_size_depends_on_the_data();
  test_bytes_that_are_no_network_are_refused();
  return failures == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
