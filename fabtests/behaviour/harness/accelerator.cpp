#include "harness/accelerator.hpp"

#include <algorithm>
#include <cstring>

namespace behaviour {

// The first member of each is the table that libfabric's object points to.
struct Disguise::EndpointTables {
    fi_ops_msg msg;
    fi_ops_tagged tagged;
    fi_ops_rma rma;
    fi_ops_atomic atomic;
    fid_ep original;
    void* descriptor;
};

struct Disguise::DomainTable {
    fi_ops_mr mr;
    fid_domain* domain;
    fi_ops_mr* original;
};

// Points arguments at translated copies, which last as long as it does.
class Disguise::Translation {
public:
    explicit Translation(void* descriptor) { descriptors_.fill(descriptor); }

    template <class Part>
    void parts(Part*& parts, void**& descriptors, size_t count) {
        if (!parts || count > descriptors_.size()) return;  // The provider must refuse it as it is.
        auto copy = std::make_shared<std::vector<std::remove_const_t<Part>>>(parts, parts + count);
        for (auto& [address, length] : *copy) address = device_address(address);
        parts = copy->data();
        descriptors = descriptors_.data();
        copies_.push_back(std::move(copy));
    }

    template <class Message>
    void message(Message& message, uint64_t flags = 0) {
        if (!(flags & FI_INJECT)) parts(message.msg_iov, message.desc, message.iov_count);
    }

private:
    std::array<void*, 16> descriptors_;
    std::vector<std::shared_ptr<void>> copies_;
};

namespace {

using Translation = Disguise::Translation;

constexpr uintptr_t device_bit = 1ULL << 54;

template <class Move>
ssize_t copy(fi_hmem_iface iface, const iovec* parts, size_t count, uint64_t offset, size_t size, Move move) {
    if (override_copies.bytes + size > override_copies.byte_limit) return -FI_EIO;
    size_t done = 0;
    for (const iovec* part = parts; part < parts + count && done < size; ++part) {
        if (iface != FI_HMEM_CUDA || part->iov_base != device_address(part->iov_base)) return -FI_EINVAL;
        const size_t skipped = std::min(offset, part->iov_len);
        const size_t length = std::min(part->iov_len - skipped, size - done);
        move(static_cast<char*>(host_address(part->iov_base)) + skipped, done, length);
        offset -= skipped;
        done += length;
    }
    ++override_copies.calls;
    override_copies.bytes += done;
    return static_cast<ssize_t>(done);
}

ssize_t copy_from(void* to, size_t size, fi_hmem_iface iface, uint64_t, const iovec* parts, size_t count,
                  uint64_t offset) {
    return copy(iface, parts, count, offset, size, [&](const char* from, size_t done, size_t length) {
        memcpy(static_cast<char*>(to) + done, from, length);
    });
}

ssize_t copy_to(fi_hmem_iface iface, uint64_t, const iovec* parts, size_t count, uint64_t offset,
                const void* from, size_t size) {
    return copy(iface, parts, count, offset, size, [&](char* to, size_t done, size_t length) {
        memcpy(to, static_cast<const char*>(from) + done, length);
    });
}

const Disguise::EndpointTables& tables_of(fid_ep* ep) {
    return *reinterpret_cast<Disguise::EndpointTables*>(ep->msg);
}

template <auto table, auto slot>
auto original(fid_ep* ep) {
    return tables_of(ep).original.*table->*slot;
}

// One wrapper for each shape of call.

template <auto table, auto slot, class Byte, class... Rest>
ssize_t flat(fid_ep* ep, Byte* buffer, size_t size, void*, Rest... rest) {
    return original<table, slot>(ep)(ep, device_address(buffer), size, tables_of(ep).descriptor, rest...);
}

template <auto table, auto slot, class Part, class... Rest>
ssize_t vector(fid_ep* ep, const Part* parts, void** descriptors, size_t count, Rest... rest) {
    Translation translation(tables_of(ep).descriptor);
    translation.parts(parts, descriptors, count);
    return original<table, slot>(ep)(ep, parts, descriptors, count, rest...);
}

template <auto table, auto slot, class Message>
ssize_t message(fid_ep* ep, const Message* given, uint64_t flags) {
    if (!given) return original<table, slot>(ep)(ep, given, flags);
    Translation translation(tables_of(ep).descriptor);
    Message message = *given;
    translation.message(message, flags);
    return original<table, slot>(ep)(ep, &message, flags);
}

template <class... Rest>
ssize_t fetch(fid_ep* ep, const void* operand, size_t count, void*, void* result, void*, Rest... rest) {
    void* const descriptor = tables_of(ep).descriptor;
    return tables_of(ep).original.atomic->readwrite(ep, device_address(operand), count, descriptor,
                                                    device_address(result), descriptor, rest...);
}

template <class... Rest>
ssize_t compare(fid_ep* ep, const void* operand, size_t count, void*, const void* expected, void*,
                void* result, void*, Rest... rest) {
    void* const descriptor = tables_of(ep).descriptor;
    return tables_of(ep).original.atomic->compwrite(ep, device_address(operand), count, descriptor,
                                                    device_address(expected), descriptor,
                                                    device_address(result), descriptor, rest...);
}

template <class... Rest>
ssize_t fetch_vector(fid_ep* ep, const fi_ioc* operands, void** descriptors, size_t count, fi_ioc* results,
                     void** result_descriptors, size_t result_count, Rest... rest) {
    Translation translation(tables_of(ep).descriptor);
    translation.parts(results, result_descriptors, result_count);
    return vector<&fid_ep::atomic, &fi_ops_atomic::readwritev>(ep, operands, descriptors, count, results,
                                                               result_descriptors, result_count, rest...);
}

template <class... Rest>
ssize_t compare_vector(fid_ep* ep, const fi_ioc* operands, void** descriptors, size_t count,
                       const fi_ioc* expected, void** expected_descriptors, size_t expected_count,
                       fi_ioc* results, void** result_descriptors, size_t result_count, Rest... rest) {
    Translation translation(tables_of(ep).descriptor);
    translation.parts(expected, expected_descriptors, expected_count);
    translation.parts(results, result_descriptors, result_count);
    return vector<&fid_ep::atomic, &fi_ops_atomic::compwritev>(ep, operands, descriptors, count, expected,
                                                               expected_descriptors, expected_count, results,
                                                               result_descriptors, result_count, rest...);
}

ssize_t fetch_message(fid_ep* ep, const fi_msg_atomic* given, fi_ioc* results, void** result_descriptors,
                      size_t result_count, uint64_t flags) {
    Translation translation(tables_of(ep).descriptor);
    fi_msg_atomic message = *given;
    translation.message(message, flags);
    translation.parts(results, result_descriptors, result_count);
    return tables_of(ep).original.atomic->readwritemsg(ep, &message, results, result_descriptors,
                                                       result_count, flags);
}

ssize_t compare_message(fid_ep* ep, const fi_msg_atomic* given, const fi_ioc* expected,
                        void** expected_descriptors, size_t expected_count, fi_ioc* results,
                        void** result_descriptors, size_t result_count, uint64_t flags) {
    Translation translation(tables_of(ep).descriptor);
    fi_msg_atomic message = *given;
    translation.message(message, flags);
    if (!(flags & FI_INJECT)) translation.parts(expected, expected_descriptors, expected_count);
    translation.parts(results, result_descriptors, result_count);
    return tables_of(ep).original.atomic->compwritemsg(ep, &message, expected, expected_descriptors,
                                                       expected_count, results, result_descriptors,
                                                       result_count, flags);
}

template <auto table, class Ops>
void wrap_messages(Ops& ops) {
    ops.recv = flat<table, &Ops::recv>;
    ops.recvv = vector<table, &Ops::recvv>;
    ops.recvmsg = message<table, &Ops::recvmsg>;
    ops.send = flat<table, &Ops::send>;
    ops.sendv = vector<table, &Ops::sendv>;
    ops.sendmsg = message<table, &Ops::sendmsg>;
    ops.senddata = flat<table, &Ops::senddata>;
}

template <auto table, class Ops>
void wrap_writes(Ops& ops) {
    ops.write = flat<table, &Ops::write>;
    ops.writev = vector<table, &Ops::writev>;
    ops.writemsg = message<table, &Ops::writemsg>;
}

int register_attributes(fid* domain, const fi_mr_attr* given, uint64_t flags, fid_mr** mr) {
    fi_mr_attr attr = *given;
    Translation translation(nullptr);
    void** unused = nullptr;
    translation.parts(attr.mr_iov, unused, attr.iov_count);
    attr.iface = FI_HMEM_CUDA;
    const auto* table = reinterpret_cast<Disguise::DomainTable*>(reinterpret_cast<fid_domain*>(domain)->mr);
    return table->original->regattr(domain, &attr, flags, mr);
}

int register_vector(fid* domain, const iovec* parts, size_t count, uint64_t access, uint64_t offset,
                    uint64_t key, uint64_t flags, fid_mr** mr, void* context) {
    fi_mr_attr attr = region_attributes(*parts, FI_HMEM_CUDA, key);
    attr.iov_count = count;
    attr.access = access;
    attr.offset = offset;
    attr.context = context;
    return register_attributes(domain, &attr, flags, mr);
}

template <class... Rest>
int register_buffer(fid* domain, const void* buffer, size_t size, Rest... rest) {
    const iovec part{const_cast<void*>(buffer), size};
    return register_vector(domain, &part, 1, rest...);
}

}  // namespace

void* device_address(const void* address) {
    return address ? reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(address) | device_bit) : nullptr;
}

void* host_address(const void* address) {
    return reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(address) & ~device_bit);
}

Options with_hmem(Options options) {
    options.caps |= FI_HMEM;
    options.mr_mode |= FI_MR_HMEM;
    return options;
}

void use_override_copies(fid_domain* domain) {
    static fi_hmem_override_ops copies{sizeof copies, copy_from, copy_to};
    OK(fi_set_ops(&domain->fid, FI_SET_OPS_HMEM_OVERRIDE, 0, &copies, nullptr));
}

fi_mr_attr region_attributes(const iovec& memory, fi_hmem_iface iface, uint64_t key) {
    fi_mr_attr attr{};
    attr.mr_iov = &memory;
    attr.iov_count = 1;
    attr.access = any_access;
    attr.requested_key = key;
    attr.iface = iface;
    return attr;
}

Disguise::Disguise(fid_domain* domain) : domain_(new DomainTable{*domain->mr, domain, domain->mr}) {
    use_override_copies(domain);
    const iovec memory{reinterpret_cast<void*>(device_bit), device_bit};
    fi_mr_attr attr = region_attributes(memory, FI_HMEM_CUDA, device_bit);
    attr.access = FI_SEND | FI_RECV | FI_READ | FI_WRITE;
    OK(fi_mr_regattr(domain, &attr, 0, everything_.out()));

    domain_->mr.reg = register_buffer;
    domain_->mr.regv = register_vector;
    domain_->mr.regattr = register_attributes;
    domain->mr = &domain_->mr;
}

Disguise::~Disguise() { domain_->domain->mr = domain_->original; }

void Disguise::cover(fid_ep* endpoint) {
    endpoints_.push_back({*endpoint->msg, *endpoint->tagged, *endpoint->rma, *endpoint->atomic, *endpoint,
                          fi_mr_desc(everything_)});
    EndpointTables& tables = endpoints_.back();
    wrap_messages<&fid_ep::msg>(tables.msg);
    wrap_messages<&fid_ep::tagged>(tables.tagged);
    wrap_writes<&fid_ep::rma>(tables.rma);
    tables.rma.writedata = flat<&fid_ep::rma, &fi_ops_rma::writedata>;
    tables.rma.read = flat<&fid_ep::rma, &fi_ops_rma::read>;
    tables.rma.readv = vector<&fid_ep::rma, &fi_ops_rma::readv>;
    tables.rma.readmsg = message<&fid_ep::rma, &fi_ops_rma::readmsg>;
    wrap_writes<&fid_ep::atomic>(tables.atomic);
    tables.atomic.readwrite = fetch;
    tables.atomic.readwritev = fetch_vector;
    tables.atomic.readwritemsg = fetch_message;
    tables.atomic.compwrite = compare;
    tables.atomic.compwritev = compare_vector;
    tables.atomic.compwritemsg = compare_message;

    endpoint->msg = &tables.msg;
    endpoint->tagged = &tables.tagged;
    endpoint->rma = &tables.rma;
    endpoint->atomic = &tables.atomic;
}

void Disguise::cover(fi_deferred_work& work) {
    Translation& translation = deferred_.emplace_back(fi_mr_desc(everything_));
    const auto translate = [&](auto&... messages) { (translation.message(messages), ...); };
    const auto& op = work.op;
    switch (work.op_type) {
    case FI_OP_RECV:
    case FI_OP_SEND: return translate(op.msg->msg);
    case FI_OP_TRECV:
    case FI_OP_TSEND: return translate(op.tagged->msg);
    case FI_OP_READ:
    case FI_OP_WRITE: return translate(op.rma->msg);
    case FI_OP_ATOMIC: return translate(op.atomic->msg);
    case FI_OP_FETCH_ATOMIC: return translate(op.fetch_atomic->msg, op.fetch_atomic->fetch);
    case FI_OP_COMPARE_ATOMIC:
        return translate(op.compare_atomic->msg, op.compare_atomic->fetch, op.compare_atomic->compare);
    default: return;
    }
}

}  // namespace behaviour
