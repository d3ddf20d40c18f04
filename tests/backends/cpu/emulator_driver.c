/* Maps a file at BASE, and runs the job that lies at its start. */
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

void worker(void *job);

int main(int count, char **arguments) {
    int file = count == 2 ? open(arguments[1], O_RDWR) : -1;
    void *job = mmap((void *)BASE, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE,
                     MAP_SHARED | MAP_FIXED, file, 0);
    if (job == MAP_FAILED) return 1;

    /* The kernel must ignore these and put them back: round upward, and no flag raised. */
    const unsigned upward = 1u << 22;
    __builtin_aarch64_set_fpcr(upward);
    __builtin_aarch64_set_fpsr(0);
    worker(job);
    return __builtin_aarch64_get_fpcr() == upward && __builtin_aarch64_get_fpsr() == 0 ? 0 : 2;
}
