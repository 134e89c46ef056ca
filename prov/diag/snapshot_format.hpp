// What a job tells srd-stat: words between spaces, in the order of the lists below. A string follows an
// equals sign and holds no space, and a list follows its length. Any change to them needs a new version.
#pragma once

#include <sstream>

#include "base/error.hpp"
#include "diag/snapshot.hpp"

namespace srd::rdm::snapshot_format {

// Every version begins with these two.
inline constexpr std::string_view greeting = "srd-stat";
inline constexpr unsigned version = 1;

void fields(auto& words, Snapshot::Stat& it) { words(it.name, it.value); }
void fields(auto& words, Snapshot::Oldest& it) { words(it.total, it.entries); }
void fields(auto& words, fi_srd_error_count& it) { words(it.err, it.status, it.count); }
void fields(auto& words, fi_srd_peer& it) {
    words(it.addr, it.address, it.device, it.flags, it.round_trip_ns, it.packets_sent, it.resends,
          it.congestion_window, it.silence_ns, it.pending, it.unexpected);
}
void fields(auto& words, fi_srd_pending& it) {
    words(it.flags, it.addr, it.address, it.tag, it.ignore, it.length, it.age_ns, it.waits_for);
}
void fields(auto& words, Snapshot& it) {
    words(it.address, it.time_ns, it.polls, it.counters, it.peers, it.errors, it.pending, it.unexpected);
}

class Writer {
public:
    void operator()(auto&... values) { (write(values), ...); }
    std::string text = concat(greeting, ' ', version);

private:
    template <class T>
    void write(std::vector<T>& list) {
        std::size_t size = list.size();
        write(size);
        for (T& element : list) write(element);
    }
    template <class T>
    void write(T& value) {
        if constexpr (std::is_integral_v<T>)
            text.append(" ").append(std::to_string(value));
        else if constexpr (std::is_convertible_v<T, std::string_view>)
            text.append(" =").append(value);
        else
            fields(*this, value);
    }
};

class Reader {
public:
    explicit Reader(const std::string& text) : input_(text) {
        std::string first;
        unsigned theirs = 0;
        require(input_ >> first >> theirs && first == greeting);
        if (theirs != version)
            refuse(FI_EINVAL, "it reports in format ", theirs, " and this program reads format ", version,
                   "; use the srd-stat that came with its provider");
    }
    void operator()(auto&... values) { (read(values), ...); }
    // Without the final line feed, the last number could have been cut short.
    void finish() { require(input_.get() == '\n'); }

private:
    static void require(bool holds) {
        if (!holds) refuse(FI_EIO, "its report is cut short or malformed");
    }
    template <class T>
    void read(std::vector<T>& list) {
        std::size_t size = 0;
        read(size);
        while (list.size() < size) read(list.emplace_back());
    }
    void read(std::string& text) {
        require(input_ >> text && text.front() == '=');
        text.erase(0, 1);
    }
    template <std::size_t size>
    void read(char (&array)[size]) {
        std::string text;
        read(text);
        array[text.copy(array, size - 1)] = '\0';
    }
    template <class T>
    void read(T& value) {
        if constexpr (std::is_integral_v<T>)
            require(!(input_ >> value).fail());
        else
            fields(*this, value);
    }

    std::istringstream input_;
};

inline std::string encode(std::vector<Snapshot> endpoints) {
    Writer writer;
    writer(endpoints);
    return writer.text + '\n';
}

// Throws, with words for the user, unless the text is whole and of our version.
inline std::vector<Snapshot> decode(const std::string& text) {
    std::vector<Snapshot> endpoints;
    Reader reader(text);
    reader(endpoints);
    reader.finish();
    return endpoints;
}

}  // namespace srd::rdm::snapshot_format
