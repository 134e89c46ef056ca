// What libefa exchanges with the EFA driver and the device. No installed header has the rings' layouts, and
// the driver's structures are renamed and extended from one release to the next.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace efasim {

// The device's fixed limits. The others are in Config.
namespace limits {
inline constexpr std::uint32_t message_size = 8928;
inline constexpr std::uint32_t rdma_size = 1U << 30;
inline constexpr std::uint32_t send_depth = 4096;
inline constexpr std::uint16_t least_send_depth = 16;
inline constexpr std::uint32_t receive_descriptors = 32'768;
inline constexpr std::uint16_t send_buffers = 2;
inline constexpr std::uint16_t receive_buffers = 3;
inline constexpr std::uint32_t protection_domains = 256;
inline constexpr std::uint32_t completion_queues = 512;
inline constexpr std::uint32_t completion_depth = 1U << 20;
inline constexpr std::uint32_t completion_vectors = 2;
inline constexpr std::uint32_t counters = 512;
inline constexpr std::uint32_t queue_pair_numbers = 8192;
inline constexpr std::uint32_t ordered_block = 128;
inline constexpr std::uint64_t region_size = 1ULL << 40;
}  // namespace limits

enum class Opcode : std::uint8_t { send, read, write };

inline constexpr std::uint32_t local_key_mask = 0xff'ffff;
inline constexpr std::uint16_t no_address_handle = 0xffff;
inline constexpr std::size_t datagram_prefix = 40;

struct Buffer {
    std::uint32_t length;
    std::uint32_t key;
    std::uint64_t address;
};

// An entry of the send ring: the first 64 bytes of this, or all 128.
struct SendDescriptor {
    static constexpr std::size_t narrow = 64, wide = 128, header_size = 32;
    enum Kind : std::uint8_t { operation_mask = 0x0f, has_immediate = 0x10, is_inline = 0x20, valid = 0x80 };
    enum Control : std::uint8_t { phase = 0x01, first = 0x04, last = 0x08 };

    std::uint16_t request_id;
    std::uint8_t kind;
    std::uint8_t control;
    std::uint16_t qpn;
    std::uint16_t count;  // of inline bytes, or of buffers
    std::uint32_t immediate;
    std::uint16_t address_handle;
    std::uint16_t hints;
    std::uint32_t qkey;
    std::array<std::byte, 12> unused;
    // For RDMA the remote buffer comes first. Then the local buffers, or in their place the inline bytes.
    std::array<Buffer, 6> buffers;
};
static_assert(sizeof(SendDescriptor) == SendDescriptor::wide);

inline constexpr std::uint16_t narrow_inline_size = 32;
inline constexpr std::uint16_t wide_inline_size = 80;

struct ReceiveDescriptor {
    static constexpr std::uint32_t first = 1U << 30, last = 1U << 31;

    std::uint64_t address;
    std::uint16_t request_id;
    std::uint16_t length;
    std::uint32_t key_and_flags;
};

// An entry of the completion ring: the first 16 bytes of this, or all 32.
struct CompletionEntry {
    enum Flags : std::uint8_t {
        phase = 0x01,
        of_send = 0x02,
        of_receive = 0x04,
        has_immediate = 0x08,
        unsolicited = 0x80,
    };
    static constexpr unsigned operation_shift = 4;

    std::uint16_t request_id;
    std::uint8_t status;
    std::uint8_t flags;
    std::uint16_t qpn;
    std::uint16_t length;
    std::uint16_t address_handle;
    std::uint16_t source_qpn;
    std::uint32_t immediate;
    // The source GID if there is no address handle, or the high half of an RDMA write's length.
    std::array<std::uint8_t, 16> extra;
};
static_assert(sizeof(CompletionEntry) == 32);

// The driver's parts of the commands and of their replies.
namespace driver {

struct ContextReply {
    std::uint32_t mask;
    std::uint32_t commands_with_driver_part = 0x3;  // query device, create AH
    std::uint16_t rings_per_cq = 1;
    std::uint16_t inline_size = narrow_inline_size;
    std::uint32_t send_ring_bytes = limits::send_depth * SendDescriptor::narrow;
    std::uint16_t batch_limit;
    std::uint16_t least_send_depth = limits::least_send_depth;
    std::uint16_t wide_inline_size;
    std::uint16_t unused;
};

struct DeviceReply {
    enum Capability : std::uint32_t {
        read = 0x01,
        rnr_retry = 0x02,
        cq_events = 0x04,
        source_gid = 0x08,
        ordered_blocks = 0x10,
        write = 0x20,
        unsolicited_write = 0x40,
        counters = 0x100,
    };

    std::uint32_t mask;
    std::uint32_t send_depth = limits::send_depth;
    std::uint32_t receive_descriptors = limits::receive_descriptors;
    std::uint16_t send_buffers = limits::send_buffers;
    std::uint16_t receive_buffers = limits::receive_buffers;
    std::uint32_t rdma_size;
    std::uint32_t capabilities;
};

// For a protection domain or an address handle.
struct NumberReply {
    std::uint32_t mask;
    std::uint16_t number;
    std::uint16_t unused;
};

struct CqRequest {
    static constexpr std::uint8_t with_channel = 0x1, with_source_gid = 0x2;

    std::uint32_t mask;
    std::uint32_t entry_size;
    std::uint16_t rings;
    std::uint8_t flags;
};

struct CqReply {
    std::uint64_t has_doorbell;
    std::uint64_t ring_key;
    std::uint64_t ring_size;
    std::uint32_t number;
    std::uint32_t doorbell_offset;
    std::uint64_t doorbell_key;
};

struct QpRequest {
    static constexpr std::uint16_t unsolicited_write = 0x1;

    std::uint32_t mask;
    std::uint32_t receive_ring_size;
    std::uint32_t send_ring_size;
    std::uint32_t driver_type;  // 0 is SRD
    std::uint16_t flags;
    std::uint8_t service_level;
};

struct QpReply {
    std::uint32_t mask;
    std::uint32_t receive_doorbell_offset;
    std::uint32_t send_doorbell_offset;
    std::uint32_t send_ring_offset;
    std::uint64_t receive_ring_key;
    std::uint64_t receive_ring_size;
    std::uint64_t receive_doorbell_key;
    std::uint64_t send_doorbell_key;
    std::uint64_t send_ring_key;
    std::uint64_t cq_rings;
};

}  // namespace driver

// The ioctl methods that have no older form as a command, and their attributes. Most are newer than our
// headers.
namespace method {

constexpr std::uint32_t number(std::uint32_t object, std::uint32_t id) {
    return 1U << 30 | object << 16 | id;
}

inline constexpr std::uint16_t of_driver = 1 << 12;
inline constexpr std::uint32_t device = 0, queue_pair = 4, region = 7, counter = 19;

inline constexpr std::uint32_t query_port_speed = number(device, 7);
inline constexpr std::uint32_t query_counters = number(device, 8);
inline constexpr std::uint32_t attach_counter = number(queue_pair, 2);
inline constexpr std::uint32_t register_dma_buffer = number(region, 4);
inline constexpr std::uint32_t query_region = number(region, of_driver);
inline constexpr std::uint32_t create_counter = number(counter, 0);
inline constexpr std::uint32_t destroy_counter = number(counter, 1);
inline constexpr std::uint32_t modify_counter = number(counter, 2);

inline constexpr std::array served{query_port_speed, query_counters, attach_counter,  register_dma_buffer,
                                   query_region,     create_counter, destroy_counter, modify_counter};

// The attributes of register_dma_buffer.
namespace dma_buffer {
enum : std::uint16_t { handle, pd_handle, offset, length, iova, fd, access_flags, resp_lkey, resp_rkey };
}

// Where a counter keeps one of its words.
struct Location {
    static constexpr std::uint32_t in_dma_buffer = 0;

    std::uint32_t type;
    std::int32_t descriptor;
    std::uint64_t flags;
    std::uint64_t address;
    std::uint64_t length;
};

}  // namespace method
}  // namespace efasim
