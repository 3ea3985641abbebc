/* Preloaded into the agent and all that it starts. While CONTROL holds a number of microseconds,
   every flush takes that much longer. CONTROL is in memory, so looking for it costs no I/O. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define CONTROL "/dev/shm/lab-slow-disk"

/* Raw system calls, because libfaketime wraps libc's sleeps. */
static void linger(void)
{
    char text[24] = {0};
    int file = open(CONTROL, O_RDONLY | O_CLOEXEC);
    if (file < 0)
        return;
    long microseconds = read(file, text, sizeof text - 1) > 0 ? atol(text) : 0;
    close(file);
    struct timespec left = {microseconds / 1000000, microseconds % 1000000 * 1000};
    while (syscall(SYS_nanosleep, &left, &left) < 0 && errno == EINTR)
        ;
}

/* The delay comes first: a power cut in the middle of it must find the data unflushed. */
static int flush(long call, int file)
{
    int before = errno;
    linger();
    errno = before;
    return syscall(call, file);
}

int fsync(int file) { return flush(SYS_fsync, file); }
int fdatasync(int file) { return flush(SYS_fdatasync, file); }
int syncfs(int file) { return flush(SYS_syncfs, file); }
