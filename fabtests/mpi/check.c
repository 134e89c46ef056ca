// An MPI program that checks every byte it moves: messages, probes, collectives and windows.
// With the argument --no-windows it leaves the last out, and with --only-windows the others.
#include <mpi.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#define CHECK(condition) check(condition, #condition, __LINE__)
#define COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))

enum { MAX_RANKS = 16, MAX_SIZE = (4 << 20) + 3, ROUNDS = 16 };

// On both sides of the sizes at which a provider is likely to change protocol.
static const int sizes[] = {0, 1, 8, 63, 257, 1400, 4096, 8193, 32768, 65537, 262144, 1 << 20, MAX_SIZE};

static int rank, ranks, left, right;
static unsigned char outgoing[MAX_SIZE], incoming[MAX_SIZE];

static MPI_Win window;
static struct Exposed {
    int64_t sum, ticket, owner;
    unsigned char bytes[MAX_SIZE];
} exposed;

static void check(bool holds, const char* condition, int line) {
    if (holds) return;
    fprintf(stderr, "check.c:%d: on rank %d, this is false: %s\n", line, rank, condition);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

// Differs by sender, size and position, so that stale or misplaced data does not pass.
static unsigned char pattern(int sender, int size, int index) {
    return (unsigned char)(((uint32_t)index * 2654435761U >> 24) + (uint32_t)(sender * 37 + size + 1));
}

static void fill(unsigned char* data, int sender, int size) {
    for (int i = 0; i < size; i++) data[i] = pattern(sender, size, i);
}

static bool came_from(const unsigned char* data, int sender, int size) {
    for (int i = 0; i < size; i++) {
        if (data[i] != pattern(sender, size, i)) return false;
    }
    return true;
}

static bool describes(const MPI_Status* status, int sender, int tag, int size) {
    int count = 0;
    MPI_Get_count(status, MPI_BYTE, &count);
    return status->MPI_SOURCE == sender && status->MPI_TAG == tag && count == size;
}

// Each rank sends every size to its right, and takes its left's with `receive`.
static void ring(bool synchronous, void (*receive)(int tag, int size)) {
    for (int tag = 0; tag < COUNT(sizes); tag++) {
        const int size = sizes[tag];
        MPI_Request send;
        fill(outgoing, rank, size);
        memset(incoming, 0, size);
        (synchronous ? MPI_Issend : MPI_Isend)(outgoing, size, MPI_BYTE, right, tag, MPI_COMM_WORLD, &send);
        receive(tag, size);
        CHECK(came_from(incoming, left, size));
        MPI_Wait(&send, MPI_STATUS_IGNORE);
    }
}

static void receive_exact(int tag, int size) {
    MPI_Status status;
    MPI_Recv(incoming, size, MPI_BYTE, left, tag, MPI_COMM_WORLD, &status);
    CHECK(describes(&status, left, tag, size));
}

static void receive_any(int tag, int size) {
    MPI_Status status;
    MPI_Recv(incoming, MAX_SIZE, MPI_BYTE, MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &status);
    CHECK(describes(&status, left, tag, size));
}

static void receive_probed(int tag, int size) {
    MPI_Status status;
    MPI_Probe(MPI_ANY_SOURCE, tag, MPI_COMM_WORLD, &status);
    CHECK(describes(&status, left, tag, size));
    receive_exact(tag, size);
}

static void receive_claimed(int tag, int size) {
    MPI_Status status;
    MPI_Message message;
    MPI_Mprobe(left, tag, MPI_COMM_WORLD, &message, &status);
    CHECK(describes(&status, left, tag, size));
    int still_there = 0;
    MPI_Iprobe(left, tag, MPI_COMM_WORLD, &still_there, MPI_STATUS_IGNORE);
    CHECK(!still_there);
    MPI_Mrecv(incoming, size, MPI_BYTE, &message, MPI_STATUS_IGNORE);
}

// Messages of all sizes that are sent before any receive is posted must still match in order.
static void unexpected_messages(void) {
    MPI_Request sends[COUNT(sizes)];
    for (int i = 0; i < COUNT(sizes); i++) {
        MPI_Isend(outgoing, sizes[COUNT(sizes) - 1 - i], MPI_BYTE, right, i, MPI_COMM_WORLD, &sends[i]);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    for (int i = 0; i < COUNT(sizes); i++) receive_any(i, sizes[COUNT(sizes) - 1 - i]);
    for (int i = 0; i < COUNT(sizes); i++) MPI_Wait(&sends[i], MPI_STATUS_IGNORE);
}

static void cancelled_receive(void) {
    MPI_Request request;
    MPI_Status status;
    int cancelled = 0;
    MPI_Irecv(incoming, 1, MPI_BYTE, left, COUNT(sizes), MPI_COMM_WORLD, &request);
    MPI_Cancel(&request);
    MPI_Wait(&request, &status);
    MPI_Test_cancelled(&status, &cancelled);
    CHECK(cancelled);
}

static void point_to_point(void) {
    ring(false, receive_exact);
    ring(true, receive_any);
    unexpected_messages();
    cancelled_receive();
}

static void probes(void) {
    ring(true, receive_probed);
    ring(false, receive_claimed);  // Open MPI 4.1 never acknowledges a claimed synchronous send
}

static int sum_of(int value, MPI_Comm comm) {
    int sum = 0;
    MPI_Allreduce(&value, &sum, 1, MPI_INT, MPI_SUM, comm);
    return sum;
}

static void collectives(void) {
    for (int i = 0; i < COUNT(sizes); i++) {
        const int root = i % ranks;
        fill(incoming, rank, sizes[i]);
        MPI_Bcast(incoming, sizes[i], MPI_BYTE, root, MPI_COMM_WORLD);
        CHECK(came_from(incoming, root, sizes[i]));
    }

    const int share = MAX_SIZE / MAX_RANKS;
    for (int to = 0; to < ranks; to++) fill(outgoing + to * share, rank * ranks + to, share);
    MPI_Alltoall(outgoing, share, MPI_BYTE, incoming, share, MPI_BYTE, MPI_COMM_WORLD);
    for (int from = 0; from < ranks; from++) {
        CHECK(came_from(incoming + from * share, from * ranks + rank, share));
    }

    CHECK(sum_of(rank, MPI_COMM_WORLD) == ranks * (ranks - 1) / 2);
    MPI_Comm half;
    MPI_Comm_split(MPI_COMM_WORLD, rank % 2, rank, &half);
    CHECK(sum_of(1, half) == (ranks + 1 - rank % 2) / 2);
    MPI_Comm_free(&half);
}

// An epoch of access to one rank's window. All ranks open and close one together.
static bool use_locks;

static void open_epoch(int target) {
    if (use_locks) {
        MPI_Barrier(MPI_COMM_WORLD);
        MPI_Win_lock(MPI_LOCK_SHARED, target, 0, window);
    } else {
        MPI_Win_fence(MPI_MODE_NOPRECEDE, window);
    }
}

static void close_epoch(int target) {
    if (use_locks) {
        MPI_Win_unlock(target, window);
        MPI_Barrier(MPI_COMM_WORLD);
    } else {
        MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
    }
}

static void put_and_get(int size) {
    const MPI_Aint bytes = offsetof(struct Exposed, bytes);
    fill(outgoing, rank, size);
    open_epoch(right);
    MPI_Put(outgoing, size, MPI_BYTE, right, bytes, size, MPI_BYTE, window);
    close_epoch(right);
    CHECK(came_from(exposed.bytes, left, size));

    open_epoch(left);
    MPI_Get(incoming, size, MPI_BYTE, left, bytes, size, MPI_BYTE, window);
    close_epoch(left);
    CHECK(came_from(incoming, (left + ranks - 1) % ranks, size));
}

static void accumulate(int target) {
    const int64_t addend = rank + 1;
    open_epoch(target);
    for (int i = 0; i < ROUNDS; i++) {
        MPI_Accumulate(&addend, 1, MPI_INT64_T, target, offsetof(struct Exposed, sum), 1, MPI_INT64_T,
                       MPI_SUM, window);
    }
    close_epoch(target);
    if (rank == target) CHECK(exposed.sum == ROUNDS * ranks * (ranks + 1) / 2);
}

// All ranks draw tickets from one word, and each ticket must be drawn once.
static void fetch_and_add(int target) {
    const int64_t one = 1;
    int64_t mine[ROUNDS], all[MAX_RANKS * ROUNDS];
    open_epoch(target);
    for (int i = 0; i < ROUNDS; i++) {
        MPI_Fetch_and_op(&one, &mine[i], MPI_INT64_T, target, offsetof(struct Exposed, ticket), MPI_SUM,
                         window);
    }
    close_epoch(target);

    bool drawn[MAX_RANKS * ROUNDS] = {false};
    MPI_Allgather(mine, ROUNDS, MPI_INT64_T, all, ROUNDS, MPI_INT64_T, MPI_COMM_WORLD);
    for (int i = 0; i < ranks * ROUNDS; i++) {
        CHECK(all[i] >= 0 && all[i] < ranks * ROUNDS && !drawn[all[i]]);
        drawn[all[i]] = true;
    }
}

// All ranks race to claim one word. One wins, and the others learn which.
static void compare_and_swap(int target) {
    const int64_t nobody = 0, me = rank + 1;
    int64_t found = -1;
    open_epoch(target);
    MPI_Compare_and_swap(&me, &nobody, &found, MPI_INT64_T, target, offsetof(struct Exposed, owner), window);
    close_epoch(target);

    int64_t owner = exposed.owner;
    MPI_Bcast(&owner, 1, MPI_INT64_T, target, MPI_COMM_WORLD);
    CHECK(found == (owner == me ? nobody : owner));
    CHECK(sum_of(found == nobody, MPI_COMM_WORLD) == 1);
}

static void one_sided(void) {
    // Without these promises MPICH sends its atomics as messages.
    MPI_Info hints;
    MPI_Info_create(&hints);
    MPI_Info_set(hints, "accumulate_ops", "same_op");
    MPI_Info_set(hints, "accumulate_ordering", "none");
    MPI_Info_set(hints, "which_accumulate_ops", "sum,cswap");
    MPI_Info_set(hints, "disable_shm_accumulate", "true");
    memset(&exposed, 0, sizeof exposed);
    MPI_Win_create(&exposed, sizeof exposed, 1, hints, MPI_COMM_WORLD, &window);
    MPI_Info_free(&hints);

    for (int i = 0; i < COUNT(sizes); i++) put_and_get(sizes[i]);
    accumulate(0);
    fetch_and_add(1 % ranks);
    compare_and_swap(2 % ranks);
    MPI_Win_free(&window);
}

static void run(const char* name, void (*part)(void)) {
    part();
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) printf("ok: %s\n", name);
    fflush(stdout);
}

int main(int argc, char** argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    CHECK(ranks <= MAX_RANKS);
    left = (rank + ranks - 1) % ranks;
    right = (rank + 1) % ranks;

    const char* const choice = argc > 1 ? argv[1] : "";
    if (strcmp(choice, "--only-windows") != 0) {
        run("point-to-point, from 0 bytes to 4 MiB", point_to_point);
        run("probes", probes);
        run("collectives", collectives);
    }
    if (strcmp(choice, "--no-windows") != 0) {
        run("put, get and atomics between fences", one_sided);
        use_locks = true;
        run("put, get and atomics under locks", one_sided);
    }
    return MPI_Finalize();
}
