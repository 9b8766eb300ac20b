// client.c once more, on the C++ interface. That file describes the commands.
#include <docc.hpp>
#include <iostream>
#include <list>

namespace {

constexpr int WIDTHS[] = {4, 8, 2, 2, 1, 2, 4, 8, 1, 2, 4, 8, 1};

template <class T>
T next() {
  T value{};
  std::cin >> value;
  return value;
}

const std::vector<unsigned char> &bytes() {
  static std::list<std::vector<unsigned char>> kept;
  for (unsigned char &byte : kept.emplace_back(next<size_t>())) byte = next<int>();
  return kept.back();
}

docc::Tensor read_tensor() {
  auto dtype = docc_dtype(next<int>());
  std::vector<int64_t> shape(next<size_t>());
  for (int64_t &extent : shape) extent = next<int64_t>();
  return docc::Tensor::view(bytes().data(), dtype, shape);
}

std::string text_of(const docc::Tensor &tensor) {
  std::string text;
  auto add = [&](int64_t number) { text += " " + std::to_string(number); };
  int64_t count = tensor.size() * WIDTHS[tensor.dtype()];
  add(tensor.dtype()), add(tensor.shape().size());
  for (int64_t extent : tensor.shape()) add(extent);
  add(count);
  for (int64_t i = 0; i < count; i++) add(static_cast<unsigned char *>(tensor.raw().data)[i]);
  return text;
}

std::string obey(docc::Module &module, const std::string &command) {
  std::string answer;
  if (command == "describe") {
    const docc_interface &model = module.describe();
    auto add = [&](const docc_spec &x) { answer += x.name + (": " + std::string(x.text)) + ";"; };
    std::for_each(model.inputs, model.inputs + model.input_count, add);
    std::for_each(model.outputs, model.outputs + model.output_count, add);
  } else if (command == "forward") {
    std::vector<docc::Tensor> inputs;
    for (int n = next<int>(); n; n--) inputs.push_back(read_tensor().to(module.device()));
    for (const docc::Tensor &output : module.forward(inputs)) answer += text_of(output.to("cpu"));
  } else if (command == "set") {
    std::map<std::string, docc::Tensor> params;
    for (int n = next<int>(); n; n--) {
      auto name = next<std::string>();
      params.emplace(name, read_tensor());
    }
    module.set_params(params);
  } else if (command == "file") {
    module.load_params(next<std::string>());
  } else if (command == "memory") {
    const auto &contents = bytes();
    module.load_params(contents.data(), contents.size());
  } else if (command == "move") {
    answer = module.to(next<std::string>()).device();
  } else if (command == "threads") {
    module.set_threads(next<int64_t>());
    answer = std::to_string(module.threads());
  }
  return answer;
}

void report(const docc::Error &error) {
  std::cout << error.status() << " " << error.what() << std::endl;
}

}  // namespace

int main(int, char **argv) try {
  auto module = docc::Module::load(argv[1], argv[2]);
  std::cout << "0 " << std::endl;
  for (std::string command; std::cin >> command;) try {
      std::string answer = obey(module, command);
      std::cout << "0 " << answer << std::endl;
    } catch (const docc::Error &error) {
      report(error);
    }
} catch (const docc::Error &error) {
  report(error);
}
