// Uses the model `Log` of conftest.py through docc.hpp and docc.h: `sessions FOLDER DEVICE`.
#include <docc.hpp>
#include <thread>

#include "checks.hpp"

using docc::Module;
using docc::Session;
using docc::Tensor;

std::string device;

template <class User>
float append(User &user, float value, int64_t check = 0) {
  auto outputs = user.forward_by_name({{"check", Tensor::view(&check, {1}).to(device)},
                                       {"value", Tensor::view(&value, {1}).to(device)}});
  return outputs[0].to("cpu").template data<float>()[0];
}

template <class User>
std::pair<float, int64_t> peek(User &user, int64_t at) {
  auto outputs = user.entry("peek")({Tensor::view(&at, {1}).to(device)});
  return {outputs[0].to("cpu").template data<float>()[0],
          outputs[1].to("cpu").template data<int64_t>()[0]};
}

void set_gain(Module &module, float gain) { module.set_params({{"gain", Tensor::view(&gain, {1})}}); }

// It may run on many threads at once.
void use(Session session, float value) {
  CHECK(append(session, value) == value && append(session, 1) == value + 1);
  Session copy = session.copy();
  CHECK(append(copy, 5) == value + 6 && peek(session, 2) == std::make_pair(0.f, int64_t(2)));
  CHECK_THROWS(append(copy, 9, 4), DOCC_ERROR_INDEX, "out of range");
  CHECK(peek(copy, 3) == std::make_pair(0.f, int64_t(3)) && append(copy, 2) == value + 8);
  CHECK_THROWS(append(copy, 9), DOCC_ERROR_INDEX, "out of range");
  CHECK(peek(copy, 0) == std::make_pair(value, int64_t(4)));
  copy.reset(), copy.seed(5);  // This model draws nothing.
  CHECK(append(copy, 3) == 3);
}

void misuse(const Module &module) {
  Session session = module.session();
  Tensor any = Tensor::view("\0\0\0\0\0\0\0", DOCC_UINT8, {1});
  CHECK_THROWS(session.forward({any, any}), DOCC_ERROR_INPUT, "by name: \"value\", \"check\"");
  CHECK_THROWS(session.forward_by_name({{"value", any}, {"chek", any}}), DOCC_ERROR_INPUT, "\"check\"");
  CHECK_THROWS(session.forward_by_name({{"value", any}}), DOCC_ERROR_INPUT, "expected 2 inputs");
  CHECK_THROWS(session.entry("poke"), DOCC_ERROR_INPUT, "it has \"forward\", \"peek\"");
  CHECK(session.entry("peek").describe().output_count == 2 && peek(session, 0).second == 0);
}

void many_threads(Module &module) {
  std::vector<std::thread> users;
  for (int n = 0; n < 4; n++)
    users.emplace_back([&, n] {
      for (int round = 0; round < 20; round++) use(module.session(), float(n + round));
      append(module, 1);  // In the module's own session, where threads take turns.
    });
  for (int round = 0; round < 20; round++) set_gain(module, 1);
  for (std::thread &user : users) user.join();
  CHECK(peek(module, 3) == std::make_pair(1.f, int64_t(4)));
}

void in_c(const char *folder) {
  docc_module *module;
  docc_session *session, *copy;
  docc_error error;
  float value = 7;
  int64_t zero = 0;
  const char *names[] = {"check", "value"};
  docc_tensor inputs[] = {Tensor::view(&zero, {1}).raw(), Tensor::view(&value, {1}).raw()}, outputs[2];
  inputs[0].device = inputs[1].device = NULL;
  CHECK(!docc_load(folder, "cpu", &module, &error) && !docc_session_new(module, &session, &error));
  CHECK(docc_forward(module, inputs, 2, outputs, 1, &error) == DOCC_ERROR_INPUT);
  docc_free(module);
  CHECK(!docc_session_call(session, NULL, names, inputs, 2, outputs, 1, &error));
  docc_release(outputs);
  CHECK(!docc_session_copy(session, &copy, &error) && !docc_session_reset(session, &error));
  for (docc_session *each : {session, copy}) {
    CHECK(docc_session_call(each, "poke", NULL, inputs, 1, outputs, 2, &error) == DOCC_ERROR_INPUT);
    CHECK(!docc_session_call(each, "peek", NULL, inputs, 1, outputs, 2, &error));
    CHECK(*(float *)outputs[0].data == (each == copy ? 7 : 0));
    docc_release(outputs), docc_release(outputs + 1), docc_session_free(each);
  }
}

int main(int, char **arguments) {
  in_c(arguments[1]);
  Module module = Module::load(arguments[1], device = arguments[2]);
  use(module.session(), 2), misuse(module), many_threads(module);

  // New weights reach all sessions and leave their state. Moving takes the module's own along.
  Session session = module.session();
  append(session, 1), set_gain(module, 10);
  CHECK(append(session, 1) == 11);
  module.reset(), append(module, 1);
  module.to(device = device == "cpu" ? "toy" : "cpu");
  CHECK(append(module, 2) == 30);
}
