// Runs a model on raw files: export_check MODEL {FILE DTYPE RANK EXTENT...}
// Its outputs, which must be float32, go to the standard output one after another.
#include <docc.hpp>
#include <fstream>
#include <iterator>
#include <list>

int main(int, char **argv) {
  auto module = docc::Module::load(*++argv, "cpu");
  std::list<std::vector<char>> files;
  std::vector<docc::Tensor> inputs;
  while (*++argv) {
    std::ifstream file(*argv, std::ios::binary);
    files.emplace_back(std::istreambuf_iterator<char>(file), std::istreambuf_iterator<char>());
    docc_dtype dtype = std::string(*++argv) == "int64" ? DOCC_INT64 : DOCC_FLOAT32;
    std::vector<int64_t> shape(atoi(*++argv));
    for (int64_t &extent : shape) extent = atol(*++argv);
    inputs.push_back(docc::Tensor::view(files.back().data(), dtype, shape));
  }
  for (const docc::Tensor &output : module.forward(inputs))
    fwrite(output.data<float>(), sizeof(float), output.size(), stdout);
}
