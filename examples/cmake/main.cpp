// Runs any exported model on zeros: run_model MODEL [DEVICE]
#include <docc.hpp>
#include <iostream>

int main(int argc, char **argv) try {
  if (argc < 2) throw std::invalid_argument("usage: run_model MODEL [DEVICE]");
  auto module = docc::Module::load(argv[1], "cpu");
  if (argc > 2) module.to(argv[2]);
  const docc_interface &model = module.describe();

  std::vector<std::vector<double>> zeros;  // No element is wider than a double.
  std::map<std::string, docc::Tensor> inputs;
  for (int64_t i = 0; i < model.input_count; i++) {
    const docc_spec &spec = model.inputs[i];
    std::cout << spec.name << ": " << spec.text << "\n";
    std::vector<int64_t> shape(spec.shape, spec.shape + spec.rank);
    size_t count = 1;
    for (int64_t &extent : shape) count *= extent = extent < 0 ? 2 : extent;  // -1 is dynamic.
    zeros.emplace_back(count);
    auto input = docc::Tensor::view(zeros.back().data(), docc_dtype(spec.dtype), shape);
    inputs[spec.name] = input.to(module.device());
  }

  std::vector<docc::Tensor> outputs = module.forward_by_name(inputs);
  for (size_t o = 0; o < outputs.size(); o++) {
    docc::Tensor output = outputs[o].to("cpu");
    if (output.dtype() == DOCC_FLOAT32 && output.size())
      std::cout << model.outputs[o].name << ": first element " << output.data<float>()[0] << "\n";
  }
} catch (const std::exception &error) {
  std::cerr << error.what() << "\n";
  return 1;
}
