// Objects with stable addresses, which allocate only while the pool grows. trim() gives that memory back.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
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
        for (std::size_t slab = 0; slab < slabs_.size();
             ++slab) {  // NOLINT(modernize-loop-convert): it may grow
            for (Slot& slot : slots_of(slabs_[slab])) {
                if (slot.live()) visit(slot.object);
            }
        }
    }
    std::size_t size() const { return size_; }

    bool has_spare() const { return free_; }
    // The next create() then needs no allocation.
    void reserve() {
        if (!free_) [[unlikely]]
            grow();
    }

    template <class... Arguments>
    T& create(Arguments&&... arguments) {
        reserve();
        return create_in_spare(std::forward<Arguments>(arguments)...);
    }
    template <class... Arguments>
    T& create_in_spare(Arguments&&... arguments) {
        Slot& slot = *free_;
        free_ = slot.next_free;
        try {
            new (&slot.object) T(std::forward<Arguments>(arguments)...);
        } catch (...) {
            slot.next_free = std::exchange(free_, &slot);
            throw;
        }
        ++slot.generation;
        ++size_;
        return slot.object;
    }

    void destroy(T& object) {
        Slot& slot = slot_of(object);
        object.~T();
        ++slot.generation;
        --size_;
        slot.next_free = std::exchange(free_, &slot);
    }

    static PoolId id_of(T& object) {
        const Slot& slot = slot_of(object);
        return PoolId{std::uint64_t{slot.generation} << 32 | slot.index};
    }

    T* find(PoolId id) {
        const auto index = static_cast<std::uint32_t>(id);
        if (index / slab_size >= slabs_.size() || !slabs_[index / slab_size]) return nullptr;
        Slot& slot = slabs_[index / slab_size][index % slab_size];
        return slot.live() && id_of(slot.object) == id ? &slot.object : nullptr;
    }

    // Frees the slabs that are empty, but for a few, and gives their bytes.
    std::size_t trim() {
        constexpr std::size_t slab_bytes = slab_size * sizeof(Slot), kept_bytes = 256 * 1024;
        const std::size_t before = slab_count_;
        if ((before * slab_size - size_) * sizeof(Slot) <= kept_bytes + before * slab_bytes / 4) return 0;
        free_ = nullptr;
        for (std::size_t slab = slabs_.size(); slab-- > 0;) {
            const std::span<Slot> slots = slots_of(slabs_[slab]);
            if (slots.empty() || slab_count_ * slab_bytes <= kept_bytes ||
                std::ranges::any_of(slots, &Slot::live)) {
                offer(slots);
                continue;
            }
            for (const Slot& slot : slots) fresh_generation_ = std::max(fresh_generation_, slot.generation);
            slabs_[slab].reset();
            --slab_count_;
        }
        first_gap_ = 0;
        return (before - slab_count_) * slab_bytes;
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

    using Slab = std::unique_ptr<Slot[]>;

    static Slot& slot_of(T& object) { return reinterpret_cast<Slot&>(object); }
    static std::span<Slot> slots_of(const Slab& slab) { return {slab.get(), slab ? slab_size : 0}; }

    // The first is the first to be taken.
    void offer(std::span<Slot> slots) {
        for (std::size_t index = slots.size(); index-- > 0;) {
            if (!slots[index].live()) slots[index].next_free = std::exchange(free_, &slots[index]);
        }
    }

    [[gnu::noinline]] void grow() {
        while (first_gap_ < slabs_.size() && slabs_[first_gap_]) ++first_gap_;
        if (first_gap_ == slabs_.size()) slabs_.emplace_back();
        const std::span<Slot> slots = slots_of(slabs_[first_gap_] = std::make_unique<Slot[]>(slab_size));
        ++slab_count_;
        for (std::size_t index = 0; index < slab_size; ++index) {
            slots[index].index = static_cast<std::uint32_t>(first_gap_ * slab_size + index);
            slots[index].generation = fresh_generation_;
        }
        offer(slots);
    }

    Slot* free_ = nullptr;
    std::size_t size_ = 0;
    std::vector<Slab> slabs_;  // null where one was freed
    std::size_t slab_count_ = 0;
    std::size_t first_gap_ = 0;           // none lies before it
    std::uint32_t fresh_generation_ = 0;  // past the ids of the slabs that were freed
};

}  // namespace srd
