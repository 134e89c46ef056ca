// Four threads of each rank pass numbers round the ranks at once, each on a communicator of its own.
#include <mpi.h>
#include <pthread.h>
#include <stdio.h>

enum { THREADS = 4, ROUNDS = 50, MOST = 40000 };

struct Ring {
    MPI_Comm ranks;
    int number;
    int outgoing[MOST], incoming[MOST];
};

static void give_up(const char* why) {
    fprintf(stderr, "threads.c: %s\n", why);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static void* pass_round(void* argument) {
    struct Ring* const ring = argument;
    int rank = 0, ranks = 0;
    MPI_Comm_rank(ring->ranks, &rank);
    MPI_Comm_size(ring->ranks, &ranks);
    const int left = (rank + ranks - 1) % ranks, right = (rank + 1) % ranks;
    for (int round = 0; round < ROUNDS; round++) {
        const int count = round % 10 == 9 ? MOST : round + 1, base = round * THREADS + ring->number;
        for (int i = 0; i < count; i++) ring->outgoing[i] = (base + i) * ranks + rank;
        MPI_Sendrecv(ring->outgoing, count, MPI_INT, right, 0, ring->incoming, count, MPI_INT, left, 0,
                     ring->ranks, MPI_STATUS_IGNORE);
        for (int i = 0; i < count; i++) {
            if (ring->incoming[i] != (base + i) * ranks + left) give_up("a number is wrong");
        }
    }
    return NULL;
}

int main(int argc, char** argv) {
    int level = 0;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &level);
    if (level != MPI_THREAD_MULTIPLE) give_up("MPI_THREAD_MULTIPLE was not granted");
    static struct Ring rings[THREADS];
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) {
        rings[i].number = i;
        MPI_Comm_dup(MPI_COMM_WORLD, &rings[i].ranks);
    }
    for (int i = 0; i < THREADS; i++) {
        if (pthread_create(&threads[i], NULL, pass_round, &rings[i]) != 0) give_up("a thread did not start");
    }
    for (int i = 0; i < THREADS; i++) {
        pthread_join(threads[i], NULL);
        MPI_Comm_free(&rings[i].ranks);
    }
    return MPI_Finalize();
}
