// Ranks play ping-pong in pairs, all at once. Rank 0 prints each size and half its round trip in
// microseconds. Usage: pingpong SECONDS SIZE...
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void play(int rank, char* sent, char* received, int size, long trips) {
    const int partner = rank ^ 1;
    for (long trip = 0; trip < trips; ++trip) {
        if (rank < partner) MPI_Send(sent, size, MPI_CHAR, partner, 0, MPI_COMM_WORLD);
        MPI_Recv(received, size, MPI_CHAR, partner, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        if (rank > partner) MPI_Send(sent, size, MPI_CHAR, partner, 0, MPI_COMM_WORLD);
    }
}

// Doubles the trips until the slowest pair takes long enough, so the earlier batches are the warm-up.
static double half_round_trip(int rank, int size, double seconds) {
    char* sent = malloc(2 * (size_t)size + 1);
    if (!sent) abort();
    char* received = sent + size;
    for (int i = 0; i < size; ++i) sent[i] = (char)(i % 251 + 1);

    long trips = 1;
    for (double elapsed = 0;; trips *= 2) {
        for (int i = 0; i < size; ++i) received[i] = 0;
        MPI_Barrier(MPI_COMM_WORLD);
        const double start = MPI_Wtime();
        play(rank, sent, received, size, trips);
        elapsed = MPI_Wtime() - start;
        MPI_Allreduce(MPI_IN_PLACE, &elapsed, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
        if (memcmp(sent, received, (size_t)size) != 0) {
            fprintf(stderr, "pingpong: a message of %d bytes arrived wrong\n", size);
            MPI_Abort(MPI_COMM_WORLD, 1);
        }
        if (trips > 1 && elapsed >= seconds) {
            free(sent);
            return elapsed / (double)trips / 2;
        }
    }
}

int main(int argc, char** argv) {
    int rank = 0, ranks = 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    if (argc < 3 || ranks % 2 != 0) {
        fprintf(stderr, "usage, on an even number of ranks: pingpong SECONDS SIZE...\n");
        MPI_Abort(MPI_COMM_WORLD, 2);
    }
    for (int i = 2; i < argc; ++i) {
        const int size = (int)strtol(argv[i], NULL, 10);
        const double time = half_round_trip(rank, size, strtod(argv[1], NULL));
        if (rank == 0) printf("pingpong %d %.4f\n", size, time * 1e6);
    }
    MPI_Finalize();
    return 0;
}
