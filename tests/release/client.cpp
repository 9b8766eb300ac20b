// client.c once more, on the C++ interface. That file describes the commands. With SESSIONS, which
// needs the headers of docc 0.2 or later, it has these for one session too:
//
//   call ENTRY COUNT {NAME TENSOR}...  the outputs
//   generate COUNT TOKEN...            the tokens that follow
//   copy, reset, seed NUMBER           `copy` goes on in the copy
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

std::map<std::string, docc::Tensor> read_named() {
  std::map<std::string, docc::Tensor> tensors;
  for (int n = next<int>(); n; n--) {
    auto name = next<std::string>();
    tensors.emplace(name, read_tensor());
  }
  return tensors;
}

const char *path;

std::string obey(docc::Module &module, const std::string &command) {
  std::string answer;
#ifdef SESSIONS
  static docc::Session session = module.session();
  if (command == "call") {
    docc::Entry entry = session.entry(next<std::string>());
    for (const docc::Tensor &output : entry.by_name(read_named())) answer += text_of(output);
  } else if (command == "generate") {
    std::vector<int64_t> prompt(next<size_t>());
    for (int64_t &token : prompt) token = next<int64_t>();
    for (int64_t token : docc::Generator::load(path).generate(session, prompt, {6, 0.9, 20, 0.9, 5}))
      answer += " " + std::to_string(token);
  } else if (command == "copy") {
    session = session.copy();
  } else if (command == "reset") {
    session.reset();
  } else if (command == "seed") {
    session.seed(next<uint64_t>());
  }
#endif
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
    module.set_params(read_named());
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
  auto module = docc::Module::load(path = argv[1], argv[2]);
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
