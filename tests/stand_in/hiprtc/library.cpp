// The stand-in for libhiprtc.so. It hands each program to host_build.py; the build defines PYTHON and SCRIPT.

#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <string>
#include <vector>

#define EXPORTED extern "C" __attribute__((visibility("default")))

namespace {

enum Result { success = 0, invalid_input = 3, invalid_program = 4, compilation_failed = 6, internal_error = 11 };

struct Program {
  std::string files;  // the name and text of the source, then of each header, all ending in NUL
  std::string code, log;

  void add(const char* name, const char* text) { files += std::string(name) + '\0' + text + '\0'; }
};

// A file in memory. Unlike a pipe, it never fills up.
struct Scratch {
  int file = memfd_create("hiprtc", MFD_CLOEXEC);

  ~Scratch() { close(file); }

  bool put(const std::string& text) { return pwrite(file, text.data(), text.size(), 0) == ssize_t(text.size()); }

  std::string get() {
    std::string text(lseek(file, 0, SEEK_END), '\0');
    return pread(file, text.data(), text.size(), 0) < 0 ? "" : text;
  }
};

Result run_script(Program& program, std::vector<const char*> command) {
  Scratch standard[3];
  if (!standard[STDIN_FILENO].put(program.files)) return internal_error;
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  for (int i = 0; i < 3; ++i) posix_spawn_file_actions_adddup2(&actions, standard[i].file, i);
  command.push_back(nullptr);
  pid_t child;
  int error = posix_spawn(&child, command[0], &actions, nullptr, const_cast<char**>(command.data()), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error) return internal_error;

  int status;
  while (waitpid(child, &status, 0) < 0) {
    if (errno != EINTR) return internal_error;
  }
  program.code = standard[STDOUT_FILENO].get();
  program.log = standard[STDERR_FILENO].get();
  return status ? compilation_failed : success;
}

Result get_size(const Program* program, std::string Program::*part, size_t* size) {
  if (!program) return invalid_program;
  if (!size) return invalid_input;
  *size = (program->*part).size();
  return success;
}

Result get(const Program* program, std::string Program::*part, char* out) {
  if (!program) return invalid_program;
  if (!out) return invalid_input;
  (program->*part).copy(out, std::string::npos);
  return success;
}

}  // namespace

using Handle = void*;

static Program* program_of(Handle handle) { return static_cast<Program*>(handle); }

EXPORTED int hiprtcVersion(int* major, int* minor) {
  if (!major || !minor) return invalid_input;
  *major = 9, *minor = 0;  // not ROCm's release
  return success;
}

EXPORTED int hiprtcCreateProgram(Handle* out, const char* source, const char* name, int count, const char** headers,
                                 const char** header_names) {
  if (!out) return invalid_program;
  if (!source || count < 0 || (count && !(headers && header_names))) return invalid_input;
  Program* program = new Program;
  program->add(name ? name : "default_program", source);
  for (int i = 0; i < count; ++i) program->add(header_names[i], headers[i]);
  *out = program;
  return success;
}

EXPORTED int hiprtcCompileProgram(Handle handle, int count, const char** options) {
  if (!handle) return invalid_program;
  std::vector<const char*> command = {PYTHON, SCRIPT};
  command.insert(command.end(), options, options + count);
  return run_script(*program_of(handle), command);
}

EXPORTED int hiprtcDestroyProgram(Handle* handle) {
  if (!handle) return invalid_input;
  delete program_of(*handle);
  return success;
}

EXPORTED int hiprtcGetProgramLogSize(Handle of, size_t* size) { return get_size(program_of(of), &Program::log, size); }
EXPORTED int hiprtcGetProgramLog(Handle of, char* out) { return get(program_of(of), &Program::log, out); }
EXPORTED int hiprtcGetCodeSize(Handle of, size_t* size) { return get_size(program_of(of), &Program::code, size); }
EXPORTED int hiprtcGetCode(Handle of, char* out) { return get(program_of(of), &Program::code, out); }
