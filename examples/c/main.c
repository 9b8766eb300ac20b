/* Runs any exported model on zeros.

     cc -std=c99 -Imodel/include main.c -o run_model -ldl
     ./run_model model [DEVICE] */
#include <docc.h>

static docc_error error;

static void check(docc_status status) {
  if (status == DOCC_OK) return;
  fprintf(stderr, "%s\n", error.text);
  exit(1);
}

/* On the module's device. */
static docc_tensor zeros(const docc_module *module, const docc_spec *spec) {
  docc_tensor on_host = {.dtype = spec->dtype, .rank = spec->rank}, copy;
  size_t count = 1;
  for (int d = 0; d < spec->rank; d++)
    count *= on_host.shape[d] = spec->shape[d] < 0 ? 2 : spec->shape[d]; /* -1 is dynamic. */
  on_host.data = calloc(count, sizeof(double)); /* No element is wider. */
  check(docc_copy(module, &on_host, docc_device_of(module), &copy, &error));
  free(on_host.data);
  return copy;
}

int main(int argc, char **argv) {
  if (argc < 2) return fprintf(stderr, "usage: run_model MODEL [DEVICE]\n"), 2;
  docc_module *module;
  check(docc_load(argv[1], argc > 2 ? argv[2] : "cpu", &module, &error));
  const docc_interface *model = docc_describe(module);

  docc_tensor inputs[model->input_count + 1], outputs[model->output_count + 1];
  const char *names[model->input_count + 1];
  for (int64_t i = 0; i < model->input_count; i++) {
    names[i] = model->inputs[i].name;
    printf("%s: %s\n", model->inputs[i].name, model->inputs[i].text);
    inputs[i] = zeros(module, &model->inputs[i]);
  }
  check(docc_forward_by_name(module, names, inputs, model->input_count, outputs,
                             model->output_count, &error));

  for (int64_t o = 0; o < model->output_count; o++) {
    docc_tensor output;
    check(docc_copy(module, &outputs[o], "cpu", &output, &error));
    int is_empty = 0;
    for (int d = 0; d < output.rank; d++) is_empty |= !output.shape[d];
    if (output.dtype == DOCC_FLOAT32 && !is_empty)
      printf("%s: first element %g\n", model->outputs[o].name, *(float *)output.data);
    docc_release(&output), docc_release(&outputs[o]);
  }
  for (int64_t i = 0; i < model->input_count; i++) docc_release(&inputs[i]);
  docc_free(module);
}
