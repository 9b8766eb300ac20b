// Uses the model of conftest.py through docc.hpp: `scenarios NAME FOLDER [ROUNDS]`.
#include <atomic>
#include <docc.hpp>
#include <fstream>
#include <iostream>
#include <random>
#include <sstream>
#include <thread>

#include "checks.hpp"

using docc::Module;
using docc::Tensor;

const std::vector<float> ONES(64, 1);
const int64_t ZERO = 0;
const Tensor X = Tensor::view(ONES.data(), {2, 8}), PICK = Tensor::view(&ZERO, {1});
std::string folder;
long rounds;

// The k that all weights equal. Weights that were mixed would give no whole number.
float weight_of(const Module &module) {
  auto outputs = module.forward({X.to(module.device()), PICK.to(module.device())});
  Tensor y = outputs[0].to("cpu");
  CHECK(y.shape() == (std::vector<int64_t>{2, 8}) && outputs[1].device() == module.device());
  CHECK(std::count(y.data<float>(), y.data<float>() + y.size(), y.data<float>()[0]) == 16);
  return (y.data<float>()[0] - 0.5f) / 9;
}

void set_weights(Module &module, float k) {
  std::vector<float> values(64, k);
  module.set_params(
      {{"w", Tensor::view(values.data(), {8, 8})}, {"bias", Tensor::view(values.data(), {8})}});
}

std::string read(const std::string &name) {
  std::stringstream content;
  content << std::ifstream(folder + "/" + name).rdbuf();
  return content.str();
}

void errors() {
  CHECK_THROWS(X.to("toy"), DOCC_ERROR_DEVICE, "load a model that was exported for it first");
  CHECK_THROWS(Module::load(folder + "/none"), DOCC_ERROR_FILE, "No such file");
  CHECK_THROWS(Module::load(folder, "cuda"), DOCC_ERROR_DEVICE, "not exported for \"cuda\"");
  Module module = Module::load(folder);
  auto with = [&](Tensor x) { module.forward({x, PICK}); };
  CHECK_THROWS(module.forward({X}), DOCC_ERROR_INPUT, "expected 2 inputs");
  CHECK_THROWS(with(PICK), DOCC_ERROR_INPUT, "expected float32[rows, 8], but got int64[1]");
  CHECK_THROWS(with(Tensor()), DOCC_ERROR_INPUT, "but got float32[]");
  CHECK_THROWS(with(Tensor::view(&ZERO, docc_dtype(14), {})), DOCC_ERROR_INPUT, "unknown[]");
  for (int64_t rows : {INT64_MIN, int64_t(-1), int64_t(1) << 59, INT64_MAX})
    CHECK_THROWS(with(Tensor::view(ONES.data(), {rows, 8})), DOCC_ERROR_INPUT, "or too large");
  CHECK_THROWS(with(Tensor::view(ONES.data(), {int64_t(1) << 42, 8})), DOCC_ERROR_MEMORY, "cannot");
  CHECK_THROWS(with(Tensor::view<float>(nullptr, {1, 8})), DOCC_ERROR_INPUT, "an address");
  CHECK_THROWS(Tensor::view(&ZERO, std::vector<int64_t>(17, 1)), DOCC_ERROR_INPUT, "at most 16");
  CHECK_THROWS(X.data<int32_t>(), DOCC_ERROR_INPUT, "int32 elements of a float32 tensor");
  int64_t past = 2;
  CHECK_THROWS(module.forward({X, Tensor::view(&past, {1})}), DOCC_ERROR_INDEX, "out of range");
  CHECK_THROWS(module.set_params({{"w", X}}), DOCC_ERROR_INPUT, "expected float32[8, 8]");
  CHECK_THROWS(module.load_params(folder), DOCC_ERROR_FILE, "not a regular file");
  CHECK_THROWS(module.load_params(nullptr, 9), DOCC_ERROR_FILE, "truncated");
  CHECK_THROWS(module.to("rocm"), DOCC_ERROR_DEVICE, "toy.so for \"toy\"");
  CHECK(weight_of(module) == 1);
}

void devices() {
  Module module = Module::load(folder, "cpu");
  set_weights(module, 2);
  Tensor there = X.to("toy:1");
  CHECK_THROWS(module.forward({there, PICK}), DOCC_ERROR_INPUT,
               "input \"x\" is on toy:1, but the model is on cpu. Move the input with "
               ".to(\"cpu\")");
  CHECK_THROWS(there.data<float>(), DOCC_ERROR_INPUT, ".to(\"cpu\")");
  CHECK(there.to("toy").to("cpu").data<float>()[15] == 1);
  CHECK(there.to("toy:1").raw().data == there.raw().data);

  CHECK(module.to("toy").device() == "toy:0" && weight_of(module) == 2);
  CHECK_THROWS(module.forward({X, PICK}), DOCC_ERROR_INPUT, "on cpu, but the model is on toy:0");
  CHECK_THROWS(module.to("toy:2"), DOCC_ERROR_DEVICE, "this machine has 2");
  set_weights(module, 3);
  CHECK(weight_of(module.to("toy:1").to("toy:1")) == 3);
  Tensor kept = module.forward({there, PICK.to("toy:1")})[0];
  CHECK(weight_of(module.to("cpu")) == 3 && kept.to("cpu").data<float>()[0] == 27.5f);
  module.load_params(folder + "/weights.safetensors");
  CHECK(weight_of(module) == 1);
}

// The folder is exported anew, here with another model, while the first is still loaded.
void replaced() {
  Module first = Module::load(folder);
  CHECK(!rename(folder.c_str(), (folder + ".old").c_str()));
  CHECK(!rename((folder + ".new").c_str(), folder.c_str()));
  CHECK(Module::load(folder).describe().input_count == 1 && weight_of(first) == 1);
}

// As by `cp`, which writes into the files that are there. Then the folder is deleted.
void overwritten() {
  Module first = Module::load(folder);
  CHECK(!std::system("cp -r model.new/. model/"));
  CHECK(Module::load(folder).describe().input_count == 1 && weight_of(first) == 1);
  CHECK(!std::system("rm -r model") && weight_of(first.to("toy")) == 1);
}

void threads() {
  for (const char *device : {"cpu", "toy"}) {
    Module module = Module::load(folder, device);
    std::atomic<long> calls{0};
    std::atomic<bool> done{false};
    std::vector<std::thread> callers;
    for (int n = 0; n < 8; n++)
      callers.emplace_back([&] {
        for (float last = 1; !done; calls++, std::this_thread::yield()) {
          float k = weight_of(module);
          CHECK(k >= last && k == float(long(k)));
          last = k;
        }
      });
    for (long k = 2; k <= rounds; k++) {
      for (long before = calls; calls == before;) std::this_thread::yield();
      set_weights(module, float(k));
    }
    done = true;
    for (std::thread &caller : callers) caller.join();
    CHECK(weight_of(module) == float(rounds));
  }
}

std::string mutated(std::string text, size_t reach, std::mt19937 &random) {
  static const char *PIECES[] = {
      "\"", "\\", "\\u", "\\ud83d", "\\ud83d\\ude00", "\\u0000", "{", "}", "[", "]", ",", ":", " ",
      "-1", "0", "999999999999999999", "99999999999999999999", "1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,",
      "null", "\"__metadata__\":", "\"__metadata__\":{\"a\":\"b\"},", "\"shape\":[],", "BOOL",
      "%s"};
  for (unsigned edits = 1 + random() % 3; edits-- && !text.empty();) {
    size_t at = random() % std::min(reach, text.size());
    switch (random() % 5) {
      case 0: text[at] = char(random()); break;
      case 1: text.erase(at, random() % 12); break;
      case 2: text.insert(at, text.substr(random() % text.size(), random() % 80)); break;
      case 3: text.resize(random() % 4 ? text.size() : at); break;
      default: text.insert(at, PIECES[random() % std::size(PIECES)]);
    }
  }
  return text;
}

void fuzz_weights() {
  Module module = Module::load(folder);
  std::string good = read("weights.safetensors");
  uint64_t length;
  memcpy(&length, good.data(), 8);
  std::mt19937 random(1);
  long accepted = 0;
  for (long round = 0; round < rounds; round++) {
    std::string header = mutated(good.substr(8, length), length, random);
    uint64_t stated = header.size();
    std::string file = std::string((char *)&stated, 8) + header + good.substr(8 + length);
    if (round % 8 == 0) file = mutated(good, good.size(), random);
    // Of exactly this size, so that the sanitizer sees a read past the end.
    std::vector<char> exact(file.begin(), file.end());
    try {
      module.load_params(exact.data(), exact.size());
      accepted++;
      module.load_params(good.data(), good.size());
    } catch (const docc::Error &error) {
      CHECK(error.status() == DOCC_ERROR_FILE && weight_of(module) == 1);
    }
  }
  std::cout << accepted << " of " << rounds << " were accepted\n";
  CHECK(accepted > 0 && accepted < rounds / 2);
}

void fuzz_manifest() {
  std::string good = read("manifest.json");
  std::mt19937 random(2);
  long accepted = 0;
  for (long round = 0; round < rounds; round++) {
    size_t reach = round % 2 ? 500 : good.size();  // The libraries are listed first.
    std::ofstream(folder + "/manifest.json") << mutated(good, reach, random);
    try {
      CHECK(weight_of(Module::load(folder)) == 1);
      accepted++;
    } catch (const docc::Error &error) {
      CHECK(error.status() == DOCC_ERROR_FILE || error.status() == DOCC_ERROR_DEVICE);
    }
  }
  std::cout << accepted << " of " << rounds << " were accepted\n";
  CHECK(accepted > 0 && accepted < rounds);
}

int main(int count, char **arguments) {
  folder = arguments[2], rounds = count > 3 ? atol(arguments[3]) : 0;
  std::map<std::string, void (*)()> scenarios = {
      {"errors", errors},   {"devices", devices},           {"replaced", replaced},
      {"overwritten", overwritten},
      {"threads", threads}, {"fuzz_weights", fuzz_weights}, {"fuzz_manifest", fuzz_manifest}};
  scenarios.at(arguments[1])();
}
