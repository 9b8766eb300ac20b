// Runs a model that docc has exported. For C++17; link with -ldl.
//
//   auto module = docc::Module::load("model", "cpu");
//   auto y = module.forward({docc::Tensor::view(x.data(), {1, 3, 224, 224})});
//   const float *scores = y[0].data<float>();
//
// Loading a model runs its native code, so load only what you would also execute.
#ifndef DOCC_HPP
#define DOCC_HPP

#include <algorithm>
#include <iterator>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <random>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "docc.h"

namespace docc {

// What every function here throws. The object that threw is unchanged.
class Error : public std::runtime_error {
 public:
  Error(docc_status status, const std::string &text) : std::runtime_error(text), status_(status) {}
  docc_status status() const { return status_; }

 private:
  docc_status status_;
};

namespace detail {

template <class Function, class... Arguments>
void call(Function function, Arguments... arguments) {
  docc_error error;
  if (docc_status status = function(arguments..., &error)) throw Error(status, error.text);
}

template <class Element>
constexpr docc_dtype dtype_of() {
  using T = std::remove_cv_t<Element>;
  static_assert(std::is_arithmetic_v<T> && sizeof(T) <= 8, "docc has no such element type");
  if (std::is_same_v<T, bool>) return DOCC_BOOL;
  if (std::is_floating_point_v<T>) return sizeof(T) == 4 ? DOCC_FLOAT32 : DOCC_FLOAT64;
  int doublings = (sizeof(T) > 1) + (sizeof(T) > 2) + (sizeof(T) > 4);
  return docc_dtype((std::is_signed_v<T> ? DOCC_INT8 : DOCC_UINT8) + doublings);
}

inline std::string name_of(int32_t dtype) {
  static const char *names[] = {"float32", "float64", "float16", "bfloat16", "int8",
                                "int16",   "int32",   "int64",   "uint8",    "uint16",
                                "uint32",  "uint64",  "bool"};
  return dtype >= 0 && dtype <= DOCC_BOOL ? names[dtype] : "unknown";
}

// A tensor belongs to no module, so it reaches a device through any model loaded so far.
class Libraries {
 public:
  static Libraries &known() {
    static Libraries libraries;
    return libraries;
  }

  void add(const docc_module &module) {
    std::lock_guard<std::mutex> guard(mutex_);
    apis_.emplace(kind(docc_device_of(&module)), module.session->tables_.api);
    for (const docc_library_ *it = module.folder_->libraries; it; it = it->next) {
      if (kind(it->device) == "cpu" || apis_.count(it->device)) continue;
      __atomic_add_fetch(&module.folder_->users, 1, __ATOMIC_RELAXED);
      folders_[it->device].reset(module.folder_, docc_drop_folder_);
    }
  }

  // Null for the host, which every library serves.
  const docc_api *serving(const std::string &device) {
    if (kind(device) == "cpu") return nullptr;
    std::lock_guard<std::mutex> guard(mutex_);
    if (apis_.count(kind(device))) return apis_[kind(device)];
    docc_error error = {"load a model that was exported for it first"};
    docc_tables_ tables{};
    if (folders_.count(kind(device)) &&
        !docc_find_(folders_[kind(device)].get(), nullptr, device.c_str(), &tables, &error))
      return apis_[kind(device)] = tables.api;
    throw Error(DOCC_ERROR_DEVICE, "cannot move a tensor to or from " + device + ": " + error.text);
  }

 private:
  static std::string kind(const std::string &device) { return device.substr(0, device.find(':')); }

  std::mutex mutex_;
  std::map<std::string, std::shared_ptr<docc_folder_>> folders_;  // The latest for each kind.
  std::map<std::string, const docc_api *> apis_;
};

}  // namespace detail

// Row-major elements on some device. Copies of a Tensor share them.
class Tensor {
 public:
  // Borrows `data`, which must outlive the tensor's use.
  template <class T>
  static Tensor view(const T *data, const std::vector<int64_t> &shape,
                     const std::string &device = "cpu") {
    return view(data, detail::dtype_of<T>(), shape, device);
  }

  // For the types that C++17 lacks: DOCC_FLOAT16 and DOCC_BFLOAT16.
  static Tensor view(const void *data, docc_dtype dtype, const std::vector<int64_t> &shape,
                     const std::string &device = "cpu") {
    if (shape.size() > DOCC_MAX_RANK)
      throw Error(DOCC_ERROR_INPUT, "expected at most " + std::to_string(DOCC_MAX_RANK) +
                                        " dimensions, but got " + std::to_string(shape.size()));
    Tensor tensor;
    tensor.held_->device = device;
    docc_tensor &raw = tensor.held_->raw;
    raw.data = const_cast<void *>(data), raw.dtype = dtype, raw.rank = int32_t(shape.size());
    raw.device = tensor.held_->device.c_str();
    std::copy(shape.begin(), shape.end(), raw.shape);
    return tensor;
  }

  docc_dtype dtype() const { return docc_dtype(raw().dtype); }
  std::vector<int64_t> shape() const { return {raw().shape, raw().shape + raw().rank}; }
  std::string device() const { return raw().device ? raw().device : "cpu"; }

  // The number of elements.
  int64_t size() const {
    int64_t count = 1;
    for (int64_t extent : shape()) count *= extent;
    return count;
  }

  // The elements, for the host to read. `raw().data` is their address on any device.
  template <class T>
  T *data() const {
    if (detail::dtype_of<T>() != dtype())
      throw Error(DOCC_ERROR_INPUT, "asked for " + detail::name_of(detail::dtype_of<T>()) +
                                        " elements of a " + detail::name_of(dtype()) + " tensor");
    if (!docc_same_kind_(device().c_str(), "cpu"))
      throw Error(DOCC_ERROR_INPUT, "the tensor is on " + device() +
                                        ", but is read on cpu. Move it with .to(\"cpu\").");
    return static_cast<T *>(raw().data);
  }

  const docc_tensor &raw() const { return held_->raw; }

  // This tensor if it is there already, and otherwise a copy.
  Tensor to(const std::string &device) const {
    if (indexed(device) == indexed(this->device())) return *this;
    const docc_api *from = detail::Libraries::known().serving(this->device());
    const docc_api *to = detail::Libraries::known().serving(device);
    if (!from && !to) throw Error(DOCC_ERROR_DEVICE, "there is no device " + device);
    Tensor copy;
    detail::call(docc_copy_between_, from, to, &raw(), device.c_str(), &copy.held_->raw);
    return copy;
  }

 private:
  friend class Entry;

  struct Held {
    docc_tensor raw{};
    std::string device;
    ~Held() { docc_release(&raw); }
  };

  static std::string indexed(const std::string &device) {
    return device.find(':') == std::string::npos ? device + ":0" : device;
  }

  std::shared_ptr<Held> held_ = std::make_shared<Held>();
};

// One method of a model, in one session.
class Entry {
 public:
  // The outputs are new tensors on the model's device, and may outlive it.
  std::vector<Tensor> operator()(const std::vector<Tensor> &inputs) const {
    std::vector<docc_tensor> given;
    for (const Tensor &input : inputs) given.push_back(input.raw());
    return call(nullptr, given);
  }

  std::vector<Tensor> by_name(const std::map<std::string, Tensor> &inputs) const {
    std::vector<docc_tensor> given;
    std::vector<const char *> names;
    for (const auto &[name, input] : inputs) {
      names.push_back(name.c_str());
      given.push_back(input.raw());
    }
    return call(names.data(), given);
  }

  // The names, dtypes and shapes of the inputs, outputs and weights.
  const docc_interface &describe() const { return *docc_describe_entry(session_.get(), name_); }

 private:
  friend class Session;

  Entry(std::shared_ptr<docc_session> session, const char *name) : session_(session), name_(name) {}

  std::vector<Tensor> call(const char *const *names, const std::vector<docc_tensor> &given) const {
    std::vector<docc_tensor> made(size_t(describe().output_count));
    std::vector<Tensor> outputs(made.size());
    detail::call(docc_session_call, session_.get(), name_, names, given.data(),
                 int64_t(given.size()), made.data(), int64_t(made.size()));
    for (size_t o = 0; o < made.size(); o++) outputs[o].held_->raw = made[o];
    return outputs;
  }

  std::shared_ptr<docc_session> session_;
  const char *name_;  // The library's own text.
};

// The state of one user of a model, for one thread at a time. It may outlive its module.
class Session {
 public:
  Session(Session &&) = default;
  Session &operator=(Session &&) = default;

  // These two call the first entry.
  std::vector<Tensor> forward(const std::vector<Tensor> &inputs) const { return at(0)(inputs); }

  std::vector<Tensor> forward_by_name(const std::map<std::string, Tensor> &inputs) const {
    return at(0).by_name(inputs);
  }

  Entry entry(const std::string &name) const {
    std::string known;
    for (int64_t n = 0; const char *each = docc_entry_name(session_.get(), n); n++) {
      if (name == each) return at(n);
      known += std::string(n ? ", \"" : "\"") + each + "\"";
    }
    throw Error(DOCC_ERROR_INPUT, "the model has no entry \"" + name + "\"; it has " + known);
  }

  // Back to the state that a new session has.
  void reset() { detail::call(docc_session_reset, session_.get()); }

  // Equal seeds give equal random numbers from here on. A new session has the seed 0.
  void seed(uint64_t seed) { detail::call(docc_session_seed, session_.get(), seed); }

  Session copy() const {
    docc_session *made = nullptr;
    detail::call(docc_session_copy, session_.get(), &made);
    return Session(made);
  }

 private:
  friend class Generator;
  friend class Module;

  explicit Session(docc_session *owned) : session_(owned, docc_session_free) {}
  Entry at(int64_t position) const { return {session_, docc_entry_name(session_.get(), position)}; }

  std::shared_ptr<docc_session> session_;
};

// A model and its weights on one device. Any number of threads may use it at once, except for `to`.
class Module {
 public:
  // `path` is an exported folder, or one library in it. `device` is "cpu", "cuda", "cuda:1"...
  static Module load(const std::string &path, const std::string &device = "cpu") {
    docc_module *loaded = nullptr;
    detail::call(docc_load, path.c_str(), device.c_str(), &loaded);
    Module module(loaded);
    detail::Libraries::known().add(*loaded);
    return module;
  }

  // These four use a session of the module's own. Outputs may outlive the module.
  std::vector<Tensor> forward(const std::vector<Tensor> &inputs) const {
    return own().forward(inputs);
  }

  std::vector<Tensor> forward_by_name(const std::map<std::string, Tensor> &inputs) const {
    return own().forward_by_name(inputs);
  }

  Entry entry(const std::string &name) const { return own().entry(name); }
  void reset() { own().reset(); }
  void seed(uint64_t seed) { own().seed(seed); }

  // Fresh state, and this module's weights.
  Session session() const {
    docc_session *made = nullptr;
    detail::call(docc_session_new, module_.get(), &made);
    return Session(made);
  }

  // Moves the current weights and its own session too.
  Module &to(const std::string &device) {
    detail::call(docc_move, module_.get(), device.c_str());
    detail::Libraries::known().add(*module_);
    return *this;
  }

  // These three replace all weights at once. Calls in progress finish with the old ones.
  void load_params(const std::string &safetensors_path) {
    detail::call(docc_load_params, module_.get(), safetensors_path.c_str());
  }

  void load_params(const void *safetensors, size_t length) {
    detail::call(docc_load_params_from_memory, module_.get(), safetensors, int64_t(length));
  }

  void set_params(const std::map<std::string, Tensor> &params) {
    std::vector<Tensor> on_host;
    std::vector<docc_tensor> values;
    std::vector<const char *> names;
    for (const auto &[name, value] : params) {
      values.push_back(on_host.emplace_back(value.to("cpu")).raw());
      names.push_back(name.c_str());
    }
    detail::call(docc_set_params, module_.get(), names.data(), values.data(),
                 int64_t(names.size()));
  }

  // The names, dtypes and shapes of the inputs, outputs and weights.
  const docc_interface &describe() const { return *docc_describe(module_.get()); }
  std::string device() const { return docc_device_of(module_.get()); }

  // How many threads one call may use.
  int64_t threads() const { return docc_thread_count(module_.get(), 0); }
  void set_threads(int64_t count) { docc_thread_count(module_.get(), count); }

 private:
  friend class Generator;

  explicit Module(docc_module *loaded) : module_(loaded, docc_free) {}

  Session own() const {
    __atomic_add_fetch(&module_->session->users_, 1, __ATOMIC_RELAXED);
    return Session(module_->session);
  }

  std::unique_ptr<docc_module, void (*)(docc_module *)> module_;
};

// How tokens are chosen. docc_sampling has the details.
struct Sampling {
  int64_t max_new_tokens = -1;
  double temperature = 0;
  int64_t top_k = 0;
  double top_p = 1;
  std::optional<uint64_t> seed{};                     // By default a new one each time.
  std::optional<std::vector<int64_t>> stop_tokens{};  // By default the model's own.
};

// The tokens that follow one prompt, each computed when it is asked for. It may outlive its model.
class Stream {
 public:
  // Empty after a stop token or `max_new_tokens`. Throws when the cache is full.
  std::optional<int64_t> next() {
    int64_t token;
    detail::call(docc_stream_next, stream_.get(), &token);
    return token < 0 ? std::nullopt : std::optional(token);
  }

  struct iterator {
    using iterator_category = std::input_iterator_tag;
    using value_type = int64_t;
    using difference_type = std::ptrdiff_t;
    using pointer = const int64_t *;
    using reference = int64_t;

    int64_t operator*() const { return token; }
    iterator &operator++() { return *this = stream->begin(); }
    iterator operator++(int) { return std::exchange(*this, stream->begin()); }
    bool operator==(const iterator &other) const { return token == other.token; }
    bool operator!=(const iterator &other) const { return token != other.token; }

    Stream *stream = nullptr;
    int64_t token = -1;
  };

  iterator begin() { return {this, next().value_or(-1)}; }
  iterator end() { return {}; }

 private:
  friend class Generator;

  explicit Stream(docc_stream *owned) : stream_(owned, docc_stream_free) {}

  std::unique_ptr<docc_stream, void (*)(docc_stream *)> stream_;
};

// A folder that `export_generator` has written.
//
//   for (int64_t token : docc::Generator::load("llm").generate({1, 504, 2}, {64})) ...
class Generator : public Module {
 public:
  static Generator load(const std::string &path, const std::string &device = "cpu") {
    Generator generator(Module::load(path, device));
    detail::call(docc_check_generator_, generator.module_.get());
    return generator;
  }

  // Runs the prompt in a session of its own.
  Stream generate(const std::vector<int64_t> &prompt, const Sampling &sampling = {}) const {
    return start(nullptr, prompt, sampling);
  }

  // Goes on in `session`, which then holds the prompt and every token that the stream has given.
  Stream generate(const Session &session, const std::vector<int64_t> &prompt,
                  const Sampling &sampling = {}) const {
    return start(session.session_.get(), prompt, sampling);
  }

  // How many tokens a session holds.
  int64_t max_length() const { return docc_max_length(module_.get()); }
  bool is_stop_token(int64_t token) const { return docc_is_stop_token(module_.get(), token); }

 private:
  explicit Generator(Module module) : Module(std::move(module)) {}

  Stream start(docc_session *session, const std::vector<int64_t> &prompt, const Sampling &it) const {
    uint64_t seed = it.seed ? *it.seed : std::random_device()();
    docc_sampling how = {it.max_new_tokens, it.temperature, it.top_k, it.top_p, seed, nullptr, 0};
    const int64_t none = -1;  // An empty vector may have no address.
    if (it.stop_tokens) {
      how.stop_count = int64_t(it.stop_tokens->size());
      how.stop_tokens = how.stop_count ? it.stop_tokens->data() : &none;
    }
    docc_stream *made = nullptr;
    detail::call(docc_generate, module_.get(), session, prompt.data(), int64_t(prompt.size()), &how,
                 &made);
    return Stream(made);
  }
};

}  // namespace docc

#endif
