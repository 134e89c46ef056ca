// Objects with stable addresses, which allocate only while the pool grows.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

namespace srd {

// Names an object in a pool, safely even to a peer: it stops matching once the object is destroyed.
enum class PoolId : std::uint64_t { none = 0 };

template <class T>
class Pool {
public:
    Pool() = default;
    Pool(const Pool&) = delete;
    Pool& operator=(const Pool&) = delete;
    ~Pool() {
        for_each([](T& object) { object.~T(); });
    }

    // `visit` may create and destroy objects.
    template <class Visit>
    void for_each(Visit visit) {
        for (std::size_t index = 0; index < capacity(); ++index) {
            if (slot_at(index).live()) visit(slot_at(index).object);
        }
    }

    // The next create() then needs no allocation.
    void reserve() {
        if (!free_) [[unlikely]]
            grow();
    }

    template <class... Arguments>
    T& create(Arguments&&... arguments) {
        reserve();
        Slot& slot = *free_;
        free_ = slot.next_free;
        try {
            new (&slot.object) T(std::forward<Arguments>(arguments)...);
        } catch (...) {
            slot.next_free = std::exchange(free_, &slot);
            throw;
        }
        ++slot.generation;
        return slot.object;
    }

    void destroy(T& object) {
        Slot& slot = slot_of(object);
        object.~T();
        ++slot.generation;
        slot.next_free = std::exchange(free_, &slot);
    }

    static PoolId id_of(T& object) {
        const Slot& slot = slot_of(object);
        return PoolId{std::uint64_t{slot.generation} << 32 | slot.index};
    }

    T* find(PoolId id) {
        const auto index = static_cast<std::uint32_t>(id);
        if (index >= capacity()) return nullptr;
        Slot& slot = slot_at(index);
        return slot.live() && id_of(slot.object) == id ? &slot.object : nullptr;
    }

private:
    static constexpr std::size_t slab_size = 64;

    struct Slot {
        Slot() {}
        ~Slot() {}
        bool live() const { return generation % 2 == 1; }

        union {
            T object;  // first, so that its address is the slot's
            Slot* next_free;
        };
        std::uint32_t index = 0;
        std::uint32_t generation = 0;
    };

    static Slot& slot_of(T& object) { return reinterpret_cast<Slot&>(object); }
    Slot& slot_at(std::size_t index) { return slabs_[index / slab_size][index % slab_size]; }
    std::size_t capacity() const { return slabs_.size() * slab_size; }

    [[gnu::noinline]] void grow() {
        slabs_.push_back(std::make_unique<Slot[]>(slab_size));
        for (std::size_t index = capacity(); index-- > capacity() - slab_size;) {
            Slot& slot = slot_at(index);
            slot.index = static_cast<std::uint32_t>(index);
            slot.next_free = std::exchange(free_, &slot);
        }
    }

    std::vector<std::unique_ptr<Slot[]>> slabs_;
    Slot* free_ = nullptr;
};

}  // namespace srd
