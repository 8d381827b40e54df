// What Debian's static LLVM and libstdc++ ask of a glibc after 2.28.

#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <unistd.h>

#pragma GCC visibility push(hidden)

// Zero is always safe: reference counts are then atomic.
char __libc_single_threaded = 0;

uint32_t arc4random(void) {
    uint32_t number;
    if (getentropy(&number, sizeof number) != 0) abort();
    return number;
}

// Only LLVM's timers read it.
struct usage {
    size_t fields[10];
};

struct usage mallinfo2(void) { return (struct usage){0}; }
