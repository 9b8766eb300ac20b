// Uses the model `Chain` of conftest.py: `generation FOLDER DEVICE OTHER`, where OTHER is no generator.
// Prints one sample from C and the same from C++.
#include <cmath>
#include <docc.hpp>
#include <thread>

#include "checks.hpp"

using docc::Generator;
using Tokens = std::vector<int64_t>;

const uint64_t SEED = (uint64_t(1) << 63) + 5;

Tokens all(docc::Stream stream) { return Tokens(stream.begin(), stream.end()); }

void in_c(const char *folder, const char *device, const char *other) {
  docc_module *module, *plain;
  docc_stream *stream;
  docc_error error;
  int64_t prompt[] = {3, 4}, token;
  docc_sampling how = {40, 1.5, 30, 0.9, SEED, prompt, 0};
  CHECK(!docc_load(folder, device, &module, &error) && !docc_load(other, "cpu", &plain, &error));
  CHECK(docc_generate(plain, NULL, prompt, 2, &how, &stream, &error) == DOCC_ERROR_FILE && !stream);
  CHECK(docc_generate(module, plain->session, prompt, 2, &how, &stream, &error) == DOCC_ERROR_INPUT);
  CHECK(docc_generate(module, NULL, NULL, 2, &how, &stream, &error) == DOCC_ERROR_INPUT);
  CHECK(docc_generate(module, NULL, prompt, 2, NULL, &stream, NULL) == DOCC_ERROR_INPUT);
  CHECK(!docc_generate(module, module->session, prompt, 2, &how, &stream, &error));
  docc_free(module), docc_free(plain);
  while (!docc_stream_next(stream, &token, &error) && token >= 0) printf("%d ", int(token));
  puts("");
  docc_stream_free(stream), docc_stream_free(NULL);
}

void misuse(Generator &llm) {
  CHECK_THROWS(llm.generate({}), DOCC_ERROR_INPUT, "at least one token");
  CHECK_THROWS(llm.generate({77}), DOCC_ERROR_INDEX, "");
  CHECK_THROWS(llm.generate({1}, {5, NAN}), DOCC_ERROR_INPUT, "temperature");
  CHECK_THROWS(llm.generate({1}, {5, 1, -1}), DOCC_ERROR_INPUT, "top_k");
  CHECK_THROWS(llm.generate({1}, {5, 1, 0, 1.5}), DOCC_ERROR_INPUT, "top_p");

  docc::Stream full = llm.generate(Tokens(2999, 1), {-1, 0, 0, 1, {}, Tokens{}});
  CHECK(full.next() && full.next());
  for (int again = 0; again < 2; again++) CHECK_THROWS(full.next(), DOCC_ERROR_INDEX, "");

  std::vector<float> table(77 * 77, NAN);
  llm.set_params({{"table", docc::Tensor::view(table.data(), {77, 77})}});
  CHECK_THROWS(all(llm.generate({1})), DOCC_ERROR_INPUT, "NaN");
}

int main(int, char **arguments) {
  in_c(arguments[1], arguments[2], arguments[3]);
  CHECK_THROWS(Generator::load(arguments[3]), DOCC_ERROR_FILE, "is no generator");
  docc::Sampling how = {40, 1.5, 30, 0.9, SEED, Tokens{}};
  for (int64_t token : Generator::load(arguments[1], arguments[2]).generate({3, 4}, how))
    printf("%d ", int(token));
  puts("");

  Generator llm = Generator::load(arguments[1], arguments[2]);
  CHECK(llm.max_length() == 3000 && llm.is_stop_token(0) && !llm.is_stop_token(1));
  CHECK(all(llm.generate({36})) == (Tokens{37, 74, 71}) && all(llm.generate({36}, {1})) == Tokens{37});

  docc::Session session = llm.session();
  CHECK(llm.generate(session, {1}).next() == 2);
  CHECK(all(llm.generate(session.copy(), {1}, {1})) == Tokens{5});

  Tokens expected = all(llm.generate({3, 4}, how));
  std::vector<std::thread> users;
  for (int n = 0; n < 3; n++) users.emplace_back([&] { CHECK(all(llm.generate({3, 4}, how)) == expected); });
  for (std::thread &user : users) user.join();
  how.seed.reset();
  CHECK(all(llm.generate({3, 4}, how)) != all(llm.generate({3, 4}, how)));
  misuse(llm);
}
