// Loads what the stand-in's hiprtc makes: a host library with a manifest of its kernels.
#pragma once

#include <dlfcn.h>
#include <elf.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <sstream>
#include <vector>

#include "calls.h"

struct Parameter {
  size_t size;
  bool is_pointer;
};

struct Kernel {
  size_t max_threads, static_shared_bytes;
  std::vector<Parameter> parameters;
  const char* (*entry)(const unsigned* shape, void** values);  // returns what went wrong, or null
};

struct Variable {
  char* start;
  size_t size;
};

class CodeObject {
 public:
  std::map<std::string, Variable> variables;
  std::map<std::string, Kernel> kernels;

  CodeObject(const char* image, const std::string& device_arch) {
    require(!strncmp(image, ELFMAG, SELFMAG), invalid_image);
    Elf64_Ehdr header;
    memcpy(&header, image, sizeof header);
    std::istringstream manifest(section(image, header, ".stand_in"));
    std::string arch;
    require(bool(manifest >> arch), invalid_image);
    require(arch == device_arch, no_binary_for_gpu);
    load(image, header.e_shoff + header.e_shnum * sizeof(Elf64_Shdr));  // the section table comes last
    read_variables(manifest);
    for (std::string symbol; manifest >> symbol;) kernels[symbol] = read_kernel(manifest, symbol);
  }

  CodeObject(const CodeObject&) = delete;

  ~CodeObject() {
    dlclose(library_);
    // The loader knows libraries by path. While it keeps this one, no other may have its number.
    if (!dlopen(path().c_str(), RTLD_NOLOAD | RTLD_LAZY)) close(file_);
  }

 private:
  int file_;
  void* library_;

  std::string path() const { return "/proc/self/fd/" + std::to_string(file_); }

  static std::string section(const char* image, const Elf64_Ehdr& header, const char* name) {
    std::vector<Elf64_Shdr> sections(header.e_shnum);
    memcpy(sections.data(), image + header.e_shoff, sections.size() * sizeof(Elf64_Shdr));
    for (const Elf64_Shdr& one : sections) {
      const char* its_name = image + sections[header.e_shstrndx].sh_offset + one.sh_name;
      if (!strcmp(its_name, name)) return {image + one.sh_offset, one.sh_size};
    }
    return {};
  }

  void load(const char* image, size_t size) {
    file_ = memfd_create("stand-in-kernel", MFD_CLOEXEC);
    bool written = write(file_, image, size) == ssize_t(size);
    library_ = written ? dlopen(path().c_str(), RTLD_NOW) : nullptr;
    if (!library_) close(file_);
    require(library_, invalid_image);
  }

  void read_variables(std::istream& manifest) {
    std::string anchor, symbol;
    size_t count, size;
    manifest >> anchor >> count;
    char* origin = static_cast<char*>(dlsym(library_, anchor.c_str()));
    for (ptrdiff_t offset; count-- && manifest >> symbol >> offset >> size;) variables[symbol] = {origin + offset, size};
  }

  Kernel read_kernel(std::istream& manifest, const std::string& symbol) const {
    Kernel kernel;
    size_t count;
    manifest >> kernel.max_threads >> kernel.static_shared_bytes >> count;
    kernel.parameters.resize(count);
    for (Parameter& parameter : kernel.parameters) manifest >> parameter.size >> parameter.is_pointer;
    kernel.entry = reinterpret_cast<decltype(kernel.entry)>(dlsym(library_, ("gpurt_launch_" + symbol).c_str()));
    return kernel;
  }
};
