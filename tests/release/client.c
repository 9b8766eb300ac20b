/* client MODEL DEVICE: obeys the commands on its input, and answers each with one line.

     describe                    the name and the text of each input and output
     forward COUNT TENSOR...     the outputs
     set COUNT {NAME TENSOR}...  new weights from tensors,
     file PATH                   from a safetensors file,
     memory COUNT BYTE...        or from the contents of one
     move DEVICE                 the device that the module is then on
     threads COUNT               the count that the module then has

   A TENSOR is DTYPE RANK EXTENT... COUNT BYTE... An answer starts with the status. */
#include <docc.h>

enum { MOST = 32 };
static const int WIDTHS[] = {4, 8, 2, 2, 1, 2, 4, 8, 1, 2, 4, 8, 1};
static docc_module *module;
static docc_error error;

static char *word(void) {
  char *text = calloc(4096, 1);
  if (scanf("%4095s", text) != 1) docc_free(module), exit(0);
  return text;
}

static long number(void) {
  long value;
  if (scanf("%ld", &value) != 1) exit(2);
  return value;
}

static void *bytes(long count) {
  unsigned char *data = malloc((size_t)count + 1);
  for (long i = 0; i < count; i++) data[i] = (unsigned char)number();
  return data;
}

static docc_tensor read_tensor(void) {
  docc_tensor tensor = {0};
  tensor.dtype = (int32_t)number();
  tensor.rank = (int32_t)number();
  for (int d = 0; d < tensor.rank; d++) tensor.shape[d] = number();
  tensor.data = bytes(number());
  return tensor;
}

static void print_tensor(const docc_tensor *tensor) {
  long count = WIDTHS[tensor->dtype];
  printf(" %d %d", tensor->dtype, tensor->rank);
  for (int d = 0; d < tensor->rank; d++) {
    printf(" %ld", (long)tensor->shape[d]);
    count *= tensor->shape[d];
  }
  printf(" %ld", count);
  for (long i = 0; i < count; i++) printf(" %d", ((unsigned char *)tensor->data)[i]);
}

static int answer(docc_status status) {
  printf("%d %s", status, status ? error.text : "");
  return status == DOCC_OK;
}

static void forward(void) {
  docc_tensor inputs[MOST], outputs[MOST], on_host;
  int64_t count = number(), output_count = docc_describe(module)->output_count;
  for (int64_t i = 0; i < count; i++) {
    on_host = read_tensor();
    if (docc_copy(module, &on_host, docc_device_of(module), &inputs[i], &error)) exit(3);
  }
  if (answer(docc_forward(module, inputs, count, outputs, output_count, &error)))
    for (int64_t o = 0; o < output_count; o++) {
      if (docc_copy(module, &outputs[o], "cpu", &on_host, &error)) exit(3);
      print_tensor(&on_host);
      docc_release(&on_host), docc_release(&outputs[o]);
    }
  for (int64_t i = 0; i < count; i++) docc_release(&inputs[i]);
}

static void set(void) {
  docc_tensor values[MOST];
  const char *names[MOST];
  int64_t count = number();
  for (int64_t i = 0; i < count; i++) names[i] = word(), values[i] = read_tensor();
  answer(docc_set_params(module, names, values, count, &error));
}

static void describe(void) {
  const docc_interface *model = docc_describe(module);
  answer(DOCC_OK);
  for (int64_t i = 0; i < model->input_count; i++)
    printf("%s: %s;", model->inputs[i].name, model->inputs[i].text);
  for (int64_t o = 0; o < model->output_count; o++)
    printf("%s: %s;", model->outputs[o].name, model->outputs[o].text);
}

int main(int argc, char **argv) {
  if (argc != 3 || !answer(docc_load(argv[1], argv[2], &module, &error))) return 0;
  for (;;) {
    puts(""), fflush(stdout);
    const char *command = word();
    if (!strcmp(command, "describe")) describe();
    if (!strcmp(command, "forward")) forward();
    if (!strcmp(command, "set")) set();
    if (!strcmp(command, "file")) answer(docc_load_params(module, word(), &error));
    if (!strcmp(command, "memory")) {
      long count = number();
      answer(docc_load_params_from_memory(module, bytes(count), count, &error));
    }
    if (!strcmp(command, "move") && answer(docc_move(module, word(), &error)))
      printf("%s", docc_device_of(module));
    if (!strcmp(command, "threads")) printf("0 %ld", (long)docc_thread_count(module, number()));
  }
}
