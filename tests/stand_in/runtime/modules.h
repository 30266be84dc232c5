// Modules and launches.
#pragma once

#include <array>

#include "code_object.h"
#include "memory.h"

struct Function {
  int device;
  std::string symbol;
  const Kernel& kernel;
  std::shared_ptr<CodeObject> code;  // so that queued launches outlive the module
};

struct Module {
  int device;
  std::shared_ptr<CodeObject> code;
  std::map<std::string, Handle> functions;
};

inline auto& modules = immortal<Handles<Module>>();
inline auto& functions = immortal<Handles<Function>>();

struct Shape {
  std::array<unsigned, 3> grid, block;
  unsigned shared_bytes;
};

using Arguments = std::vector<std::string>;

// Stricter: AMD's aborts or crashes when another device is current.
inline std::shared_ptr<Function> current_function(Handle handle, Status otherwise) {
  auto function = functions.get(handle, otherwise);
  require(function->device == current_device, invalid_device);
  return function;
}

inline void check_shape(const Shape& shape, const Function& function) {
  auto& [grid, block, shared_bytes] = shape;
  require(grid[0] <= kMaxGridX && grid[1] <= kMaxGridYZ && grid[2] <= kMaxGridYZ, invalid_value);
  for (int axis = 0; axis < 3; ++axis) {
    require(uint64_t(grid[axis]) * block[axis] <= UINT32_MAX, invalid_configuration);
    require(grid[axis] && block[axis] && block[axis] <= kMaxThreads, invalid_value);
  }
  // Stricter: AMD's leaves static shared memory out of the sum.
  require(shared_bytes + function.kernel.static_shared_bytes <= devices[function.device].shared_bytes, invalid_value);
  size_t threads = block[0] * block[1] * block[2];
  require(threads <= kMaxThreads, invalid_value);
  require(threads <= function.kernel.max_threads, launch_failure);
}

// Stricter: a GPU faults only when the kernel follows such a pointer.
inline void check_pointers(const Function& function, const Arguments& arguments) {
  auto is_reachable = [&](const char* address) {
    Block* block = find_block(address);
    return block && block->is_reachable_from(function.device);
  };
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!function.kernel.parameters[i].is_pointer) continue;
    const char* address;
    memcpy(&address, arguments[i].data(), sizeof address);
    require(!address || is_reachable(address) || is_reachable(address - 1), illegal_address);  // or one past the end
  }
}

inline void run_kernel(const Function& function, const Shape& shape, Arguments arguments) {
  Device& device = devices[function.device];
  if (device.fault) return;
  std::vector<void*> values;
  for (std::string& argument : arguments) values.push_back(argument.data());
  if (const char* failure = function.kernel.entry(reinterpret_cast<const unsigned*>(&shape), values.data())) {
    fprintf(stderr, "stand-in: kernel %s failed: %s\n", function.symbol.c_str(), failure);
    device.fault = launch_failure;
  }
}

EXPORTED Status hipModuleLoadData(Handle* out, const char* image) {
  return call([&] {
    require(out && image, invalid_value);
    auto code = std::make_shared<CodeObject>(image, devices[current_device].arch);
    *out = modules.add(std::make_shared<Module>(Module{current_device, code}));
  });
}

EXPORTED Status hipModuleUnload(Handle handle) {
  return call([&] {
    auto module = modules.get(handle, handle ? not_found : invalid_handle);
    for (auto& [symbol, function] : module->functions) functions.remove(function, not_found);
    for (auto& [symbol, variable] : module->code->variables) blocks.erase(variable.start);
    modules.remove(handle, not_found);
  });
}

EXPORTED Status hipModuleGetFunction(Handle* out, Handle handle, const char* symbol) {
  return call([&] {
    require(out && symbol && *symbol, invalid_value);
    auto module = modules.get(handle, handle ? not_found : invalid_handle);
    require(module->device == current_device, invalid_device);  // stricter: AMD's aborts
    auto found = module->code->kernels.find(symbol);
    require(found != module->code->kernels.end(), not_found);
    Function function = {module->device, symbol, found->second, module->code};
    Handle& known = module->functions[symbol];
    if (!known) known = functions.add(std::make_shared<Function>(function));
    *out = known;
  });
}

EXPORTED Status hipModuleGetGlobal(void** address, size_t* size, Handle handle, const char* symbol) {
  return call([&] {
    require(address && size && symbol, invalid_value);
    auto module = modules.get(handle, invalid_handle);
    require(module->device == current_device, invalid_device);
    auto found = module->code->variables.find(symbol);
    require(found != module->code->variables.end(), not_found);
    auto [start, bytes] = found->second;
    blocks[start] = {start, bytes, bytes, module->device, Block::variable};
    *address = start, *size = bytes;
  });
}

EXPORTED Status hipFuncGetAttribute(int* out, int attribute, Handle handle) {
  return call([&] {
    require(out, invalid_value);
    const Kernel& kernel = current_function(handle, invalid_handle)->kernel;
    require(attribute == kFunctionMaxThreads || attribute == kFunctionSharedBytes, not_supported);
    *out = attribute == kFunctionMaxThreads ? kernel.max_threads : kernel.static_shared_bytes;
  });
}

EXPORTED Status hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(int* out, Handle handle, int threads, size_t bytes) {
  return call([&] {
    require(out && threads > 0, invalid_value);
    size_t shared_bytes = bytes + current_function(handle, invalid_value)->kernel.static_shared_bytes;
    size_t by_threads = threads <= kMaxThreads ? 2 * kMaxThreads / threads : 0;
    *out = std::min(by_threads, devices[current_device].shared_bytes / std::max<size_t>(shared_bytes, 1));
  });
}

EXPORTED Status hipModuleLaunchKernel(Handle handle, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                                      unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                                      Handle stream_handle, const char** values, void** extra) {
  return call([&] {
    StreamPtr stream = find_stream(stream_handle, invalid_value);
    auto function = functions.get(handle, invalid_handle);
    require(function->device == stream->device, invalid_device);
    if (is_capturing(stream)) require(function->device == current_device, invalid_device);
    Shape shape = {{grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes};
    check_shape(shape, *function);
    require(!extra, values ? invalid_value : not_supported);
    require(values || function->kernel.parameters.empty(), invalid_value);

    Arguments arguments;
    for (const Parameter& parameter : function->kernel.parameters) arguments.emplace_back(*values++, parameter.size);
    // A graph does not keep its modules loaded, so the handle is looked up anew.
    Action check = [=] { check_pointers(*functions.get(handle, invalid_handle), arguments); };
    submit(stream, {check, [=] { run_kernel(*function, shape, arguments); }});
  });
}

// The blocks still run one after another, so a kernel that waits for another block would hang.
EXPORTED Status hipModuleLaunchCooperativeKernel(Handle handle, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                                                 unsigned block_x, unsigned block_y, unsigned block_z,
                                                 unsigned shared_bytes, Handle stream, const char** values) {
  int each;
  if (Status status = hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(&each, handle, block_x * block_y * block_z,
                                                                         shared_bytes)) {
    return status;
  }
  if (!devices[current_device].is_accelerator) return last_error = launch_failure;
  if (uint64_t(grid_x) * grid_y * grid_z > uint64_t(each) * kMultiprocessors) return last_error = grid_too_large;
  return hipModuleLaunchKernel(handle, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes, stream, values,
                               nullptr);
}
