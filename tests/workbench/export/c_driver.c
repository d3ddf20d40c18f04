/* Runs one call whose arrays all lie in a file. Compile with -include KERNEL.h and -DNAME=KERNEL.
 *
 * The file starts with the arguments, whose pointers are offsets into it. Prints prepare's result.
 */
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define JOIN(a, b) a##b
#define EXPAND(a, b) JOIN(a, b)
#define OWN(suffix) EXPAND(NAME, suffix)
#define PLACE(pointer) (pointer = pointer ? (void *)(file + (size_t)pointer) : NULL)

enum { MOST_ENTERING = 64, PAGE = 1 << 16 };

static void *work(void *workspace) {
    if (OWN(_work)(workspace)) abort();
    return NULL;
}

int main(int count, char **words) {
    if (count != 4) return 1;
    int descriptor = open(words[1], O_RDWR), threads = atoi(words[2]), entering = atoi(words[3]);
    char *file = mmap(NULL, lseek(descriptor, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED,
                      descriptor, 0);
    if (file == MAP_FAILED || entering > MOST_ENTERING) return 1;
    anyattn_arguments a = *(anyattn_arguments *)file;
    PLACE(a.q), PLACE(a.k), PLACE(a.v), PLACE(a.out), PLACE(a.lse);
    PLACE(a.kv_lengths), PLACE(a.q_offsets), PLACE(a.mask), PLACE(a.block_table);

    /* The workspace is full of NaN, starts at the worst alignment, and ends at a guard page. */
    int64_t size = OWN(_workspace_size)(&a, threads);
    if (size < 0) return 2;
    size_t room = size / PAGE * PAGE + PAGE;
    char *memory = mmap(NULL, room + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (memory == MAP_FAILED || mprotect(memory + room, PAGE, PROT_NONE)) return 1;
    char *workspace = memset(memory + room - size + 1, 0xFF, size - 1);
    int64_t useful = OWN(_prepare)(&a, threads, workspace, size);
    printf("%d\n", (int)useful);
    if (useful < 0) return 2;

    pthread_t others[MOST_ENTERING];
    for (int i = 0; i < entering; i++)
        if (pthread_create(&others[i], NULL, work, workspace)) return 1;
    for (int i = 0; i < entering; i++) pthread_join(others[i], NULL);
    return 0;
}
