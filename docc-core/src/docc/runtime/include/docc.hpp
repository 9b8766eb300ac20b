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
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <stdexcept>
#include <string>
#include <type_traits>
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
    folders_.insert(module.folder);
    apis_.emplace(kind(docc_device_of(&module)), module.api);
  }

  // Null for the host, which every library serves.
  const docc_api *serving(const std::string &device) {
    if (kind(device) == "cpu") return nullptr;
    std::lock_guard<std::mutex> guard(mutex_);
    if (apis_.count(kind(device))) return apis_[kind(device)];
    docc_error error = {"load a model that was exported for it first"};
    const docc_api *api = nullptr;
    for (const std::string &folder : folders_)
      if (!docc_find_(folder.c_str(), nullptr, device.c_str(), &api, &error))
        return apis_[kind(device)] = api;
    throw Error(DOCC_ERROR_DEVICE, "cannot move a tensor to or from " + device + ": " + error.text);
  }

 private:
  static std::string kind(const std::string &device) { return device.substr(0, device.find(':')); }

  std::mutex mutex_;
  std::set<std::string> folders_;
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
  friend class Module;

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

  // The outputs are new tensors on the module's device, and may outlive it.
  std::vector<Tensor> forward(const std::vector<Tensor> &inputs) const {
    std::vector<docc_tensor> given, made(size_t(describe().output_count));
    for (const Tensor &input : inputs) given.push_back(input.raw());
    std::vector<Tensor> outputs(made.size());
    detail::call(docc_forward, module_.get(), given.data(), int64_t(given.size()), made.data(),
                 int64_t(made.size()));
    for (size_t o = 0; o < made.size(); o++) outputs[o].held_->raw = made[o];
    return outputs;
  }

  // Moves the current weights too.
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
  explicit Module(docc_module *loaded) : module_(loaded, docc_free) {}

  std::unique_ptr<docc_module, void (*)(docc_module *)> module_;
};

}  // namespace docc

#endif
