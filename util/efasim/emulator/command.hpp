// One command of the kernel's verbs interface, as libibverbs wraps it in the INVOKE_WRITE ioctl, or an
// ioctl method that has no such form.
#pragma once

#include <map>
#include <vector>

#include "abi.hpp"
#include "memory.hpp"

namespace efasim {

class Command {
public:
    // Refuses every other ioctl method in the way that makes libibverbs fall back to this one.
    explicit Command(std::uint64_t ioctl_argument);

    std::uint32_t number() const { return number_; }

    // The core's part must be whole. The driver's grows with each release, and what is missing is zero.
    template <class Part>
    Part request() const {
        if (core_input_.size() < sizeof(Part)) srd::refuse(ENOSPC, "the request is too short");
        return front<Part>(core_input_);
    }
    template <class Part>
    Part driver_request() const {
        return front<Part>(driver_input_);
    }

    // To be called before anything is created, so that a reply cannot fail.
    void expect_reply(std::size_t size) const;
    std::size_t reply_size() const { return core_output_.size(); }
    void reply(const auto& part) const { write(core_output_, &part, sizeof part); }
    void driver_reply(const auto& part) const { write(driver_output_, &part, sizeof part); }

    // For the attributes of a method of its own.
    std::uint64_t value(std::uint16_t attribute) const;
    void give_handle(std::uint16_t attribute, std::uint64_t handle) const;
    template <class Part>
    Part input(std::uint16_t attribute) const {
        return front<Part>(input_bytes(attribute));
    }
    void give_output(std::uint16_t attribute, const auto& output) const {
        write(output_bytes(attribute), &output, sizeof output);
    }

private:
    std::uint64_t place_of(std::uint16_t attribute) const;
    std::vector<std::byte> input_bytes(std::uint16_t attribute) const;
    MutableBytes output_bytes(std::uint16_t attribute) const;
    template <class Part>
    static Part front(Bytes input) {
        Part part{};
        srd::copy_bytes(reinterpret_cast<std::byte*>(&part), input.data(),
                        std::min(input.size(), sizeof part));
        return part;
    }
    static void write(MutableBytes output, const void* part, std::size_t size);

    std::uint32_t number_ = UINT32_MAX;
    std::map<std::uint16_t, std::uint64_t> attribute_addresses_;
    std::vector<std::byte> core_input_, driver_input_;
    MutableBytes core_output_, driver_output_;
};

}  // namespace efasim
