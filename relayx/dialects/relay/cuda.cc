// Reach the CUDA source generator of a TVM 0.19 that was built without CUDA.
//
// Such a build exports the generator, but ships the headers of its runtime alone. So the few names that are
// needed from the compiler are declared here, and the generator lives in storage that is far larger than it is.
#include <tvm/runtime/registry.h>

#include <functional>
#include <memory>
#include <string>
#include <unordered_map>

#include "runtime/meta_data.h"

namespace tvm {
class GlobalVar;
class IRModule;
namespace tir {
class PrimFunc;
}

namespace codegen {
class CodeGenC {
 public:
  void DeclareFunction(const GlobalVar&, const tir::PrimFunc&);
  void AddFunction(const GlobalVar&, const tir::PrimFunc&);
};

class CodeGenCUDA : public CodeGenC {
 public:
  CodeGenCUDA();
  ~CodeGenCUDA();
  void Init(bool output_ssa);
  std::string Finish();

 private:
  alignas(64) char storage_[1 << 16];
};

using Functions = std::unordered_map<std::string, runtime::FunctionInfo>;
Functions ExtractFuncInfo(const IRModule&);
runtime::Module DeviceSourceModuleCreate(std::string data, std::string format, Functions, std::string kind,
                                         std::function<std::string(const std::string&)> source);
}  // namespace codegen

namespace {
using runtime::ObjectRef;
using Objects = runtime::Array<ObjectRef>;

template <class T>
const T& As(const ObjectRef& object) {
  return reinterpret_cast<const T&>(object);
}

TVM_REGISTER_GLOBAL("relayx.cuda_source").set_body_typed([](Objects names, Objects kernels) {
  auto generator = std::make_unique<codegen::CodeGenCUDA>();
  generator->Init(false);
  for (size_t i = 0; i < names.size(); ++i) {
    generator->DeclareFunction(As<GlobalVar>(names[i]), As<tir::PrimFunc>(kernels[i]));
  }
  for (size_t i = 0; i < names.size(); ++i) {
    generator->AddFunction(As<GlobalVar>(names[i]), As<tir::PrimFunc>(kernels[i]));
  }
  return generator->Finish();
});

// The module is saved in the same form as a CUDA build's, so such a build can load and run it.
TVM_REGISTER_GLOBAL("relayx.cuda_module").set_body_typed([](ObjectRef kernels, std::string binary, std::string source) {
  return codegen::DeviceSourceModuleCreate(binary, "cubin", codegen::ExtractFuncInfo(As<IRModule>(kernels)), "cuda",
                                           [source](const std::string&) { return source; });
});
}  // namespace
}  // namespace tvm
