// The two ends of one send, which scripts place on different hosts: efasim-test [talk] | efasim-test [listen]
#include <filesystem>
#include <fstream>
#include <iostream>
#include <thread>

#include "harness.hpp"

using namespace efasim::test;

namespace {

std::string name_file() {
    const char* const path = std::getenv("NAME_FILE");
    REQUIRE(path);
    return path;
}

}  // namespace

TEST_CASE("publish a name, and listen until standard input ends", "[.listen]") {
    const Node node;
    REQUIRE(node.receive({node.buffer(100)}) == 0);
    const Name name = node.name();
    std::ofstream(name_file() + ".new").write(reinterpret_cast<const char*>(&name), sizeof name);
    std::filesystem::rename(name_file() + ".new", name_file());
    std::cin.ignore(std::numeric_limits<std::streamsize>::max());
}

TEST_CASE("send 100 bytes to the published name, and print the status", "[.talk]") {
    const srd::Time deadline = srd::Clock::now() + 30s;
    while (!std::filesystem::exists(name_file()) && srd::Clock::now() < deadline)
        std::this_thread::sleep_for(2ms);
    Name peer{};
    REQUIRE(std::ifstream(name_file()).read(reinterpret_cast<char*>(&peer), sizeof peer).good());
    std::filesystem::remove(name_file());
    Node node;
    node.aim_at(peer);
    REQUIRE(node.send({node.buffer(100)}) == 0);
    std::cerr << srd::concat("status ", node.status(), ";\n");
}
