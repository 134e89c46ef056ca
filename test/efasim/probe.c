// What the launcher's tests run as a command.
//   find            looks for the default device through each of libc's functions, and names those that fail
//   count SIGNAL    prints its process id, a line for each such signal, and ends at SIGRTMAX
//   spawn PROGRAM   starts it through each of libc's functions, and prints how many of them did
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <linux/netlink.h>
#include <rdma/rdma_netlink.h>
#include <signal.h>
#include <spawn.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/wait.h>
#include <unistd.h>

#define DEVICE "/dev/infiniband/uverbs0"
#define CLASS "/sys/class/infiniband/efa_0"
#define PCI "/sys/devices/pci0000:00/0000:00:06.0"

static int failures;
#define EXPECT(truth) (void)((truth) || (printf("not so: %s\n", #truth), ++failures))

static bool is_device(const struct stat* status) {
    return S_ISCHR(status->st_mode) && status->st_rdev == makedev(231, 192);
}

static int times_listed(DIR* folder, const char* name) {
    int times = 0;
    for (struct dirent* entry; folder && (entry = readdir(folder));)
        times += strcmp(entry->d_name, name) == 0;
    return times;
}

static int times_scanned(const char* folder, const char* name) {
    struct dirent** entries;
    int times = 0;
    for (int left = scandir(folder, &entries, NULL, alphasort); left-- > 0;)
        times += strcmp(entries[left]->d_name, name) == 0;
    return times;
}

static bool begins(FILE* file, const char* text) {
    char line[64];
    return file && fgets(line, sizeof line, file) && strncmp(line, text, strlen(text)) == 0;
}

static bool resolves_to(const char* path, const char* expected) {
    char buffer[PATH_MAX];
    const char* const allocated = realpath(path, NULL);
    return allocated && strcmp(allocated, expected) == 0 && realpath(path, buffer) &&
           strcmp(buffer, expected) == 0;
}

// As UCX asks, with no address. Gives the first reply's type.
static int ask_netlink(int command) {
    const int netlink = socket(AF_NETLINK, SOCK_RAW, NETLINK_RDMA);
    struct nlmsghdr message[64] = {
        {sizeof *message, (__u16)RDMA_NL_GET_TYPE(RDMA_NL_NLDEV, command), NLM_F_REQUEST | NLM_F_DUMP, 1, 0}};
    if (send(netlink, message, sizeof *message, 0) < 0 ||
        recv(netlink, message, sizeof message, MSG_DONTWAIT) < 0)
        return -1;
    return message->nlmsg_type;
}

static int find(void) {
    struct stat status;
    struct statx extended;
    char text[PATH_MAX];
    glob_t matches;
    const int dev = open("/dev", O_RDONLY), class = open("/sys/class", O_RDONLY);

    EXPECT(access(DEVICE, R_OK | W_OK) == 0);
    EXPECT(eaccess(DEVICE, R_OK | W_OK) == 0);
    EXPECT(faccessat(dev, "infiniband/uverbs0", R_OK | W_OK, 0) == 0);
    EXPECT(access("/dev/infiniband/uverbs1", F_OK) < 0 && errno == ENOENT);
    EXPECT(stat("//dev/./infiniband/../infiniband/uverbs0", &status) == 0 && is_device(&status));
    EXPECT(lstat(DEVICE, &status) == 0 && is_device(&status));
    EXPECT(fstatat(dev, "infiniband/uverbs0", &status, 0) == 0 && is_device(&status));
    EXPECT(fstat(openat(dev, "infiniband/uverbs0", O_RDWR), &status) == 0 && is_device(&status));
    EXPECT(statx(AT_FDCWD, DEVICE, 0, STATX_TYPE, &extended) == 0 && S_ISCHR(extended.stx_mode));
    EXPECT(lstat(CLASS, &status) == 0 && S_ISLNK(status.st_mode));
    EXPECT(readlink(CLASS "/device/driver", text, sizeof text) > 0);
    EXPECT(readlinkat(class, "infiniband/efa_0", text, sizeof text) > 0);
    EXPECT(resolves_to(CLASS "/device", PCI));
    EXPECT(resolves_to("/sys/class/pci_bus/0000:00/../../0000:00:06.0", PCI));
    EXPECT(resolves_to(CLASS "/device/subsystem", "/sys/bus/pci"));
    EXPECT(resolves_to("/sys/class/infiniband/../net", "/sys/class/net"));
    EXPECT(begins(fopen("/sys/bus/pci/devices/0000:00:06.0/vendor", "r"), "0x1d0f\n"));
    EXPECT(begins(fopen(CLASS "/ports/1/gids/0", "r"), "fe80:"));
    EXPECT(begins(fopen(CLASS "/ports/1/hw_counters/send_wrs", "r"), "0\n"));

    DIR* const classes = fdopendir(class);
    EXPECT(times_listed(classes, "infiniband") == 1);
    rewinddir(classes);
    EXPECT(times_listed(classes, "infiniband") == 1);
    EXPECT(times_listed(opendir("/sys/class"), "net") == 1);
    EXPECT(times_listed(opendir("/sys"), "class") == 1);
    EXPECT(times_scanned("/dev", "infiniband") == 1 && times_scanned("/dev", "null") == 1);
    EXPECT(times_scanned("/sys", "class") == 1);
    EXPECT(glob("/sys/bus/pci/devices/*/infiniband/efa_*", 0, NULL, &matches) == 0 && matches.gl_pathc == 1);

    EXPECT(chdir("/sys/class") == 0 && access("infiniband/efa_0", F_OK) == 0);
    EXPECT(chdir("infiniband/efa_0") == 0 && begins(fopen("ports/1/gids/0", "r"), "fe80:"));

    EXPECT(ask_netlink(RDMA_NLDEV_CMD_GET) == RDMA_NL_GET_TYPE(RDMA_NL_NLDEV, RDMA_NLDEV_CMD_GET));
    EXPECT(ask_netlink(RDMA_NLDEV_CMD_RES_QP_GET) == NLMSG_ERROR);
    return failures;
}

static int count(int signal) {
    sigset_t wanted;
    sigemptyset(&wanted);
    sigaddset(&wanted, signal);
    sigaddset(&wanted, SIGRTMAX);
    sigprocmask(SIG_BLOCK, &wanted, NULL);
    alarm(30);
    dprintf(STDOUT_FILENO, "%d\n", getpid());
    for (int got; (got = sigwaitinfo(&wanted, NULL)) != SIGRTMAX;) {
        if (got == signal) dprintf(STDOUT_FILENO, "signal\n");
    }
    return 0;
}

static int spawn(char** words) {
    int started = 0;
    for (int way = 0; way < 10; ++way) {
        pid_t child = -1;
        if (way == 0) posix_spawn(&child, *words, NULL, NULL, words, environ);
        if (way == 1) posix_spawnp(&child, *words, NULL, NULL, words, environ);
        if (way >= 2 && (child = fork()) == 0) {
            if (way == 2) execve(*words, words, environ);
            if (way == 3) execv(*words, words);
            if (way == 4) execvp(*words, words);
            if (way == 5) execvpe(*words, words, environ);
            if (way == 6) execl(*words, *words, "word", NULL);
            if (way == 7) execlp(*words, *words, NULL);
            if (way == 8) execle(*words, *words, "word", NULL, environ);
            if (way == 9) fexecve(open(*words, O_RDONLY), words, environ);
            _exit(1);
        }
        int status = 1;
        started += child > 0 && waitpid(child, &status, 0) == child && status == 0;
    }
    printf("started %d\n", started);
    return 0;
}

int main(int argc, char** argv) {
    if (argc == 2 && strcmp(argv[1], "find") == 0) return find();
    if (argc == 3 && strcmp(argv[1], "count") == 0) return count(atoi(argv[2]));
    if (argc == 3 && strcmp(argv[1], "spawn") == 0) return spawn(argv + 2);
    return 2;
}
