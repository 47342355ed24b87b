// call_kernel LIBRARY FUNCTION FILE... maps the files, and calls a kernel on them in place.
// `step` takes three tables and then tensors. A stage takes a size and a count of rows, its scalars, and then tensors.
#include <dlfcn.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

struct Walk { bool (*next)(Walk*); void** tensors; int64_t begin, end, rows; };

int main(int count, char** arguments) {
  void* library = dlopen(arguments[1], RTLD_NOW);
  if (!library) return fputs(dlerror(), stderr), 1;
  void* function = dlsym(library, arguments[2]);
  void* files[64];
  for (int k = 0; k < count - 3; ++k) {
    const int file = open(arguments[3 + k], O_RDWR);
    files[k] = mmap(nullptr, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  }
  if (!strcmp(arguments[2], "step")) {
    using Step = void(int64_t, int, void*, void*, void*, void*, void*);
    ((Step*)function)(1, 2, files[0], files + 3, files[1], files[2], nullptr);
  } else {
    static int pieces = 1;
    Walk walk = {[](Walk*) { return pieces-- > 0; }, files + 2, 0, ((int64_t*)files[0])[0], ((int64_t*)files[0])[1]};
    ((void (*)(void*, Walk*))function)(files[1], &walk);
  }
}
