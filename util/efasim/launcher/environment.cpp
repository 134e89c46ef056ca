#include "environment.hpp"

#include <sys/stat.h>

#include <fstream>

#include "base/random.hpp"
#include "host/ledger.hpp"
#include "host/names.hpp"

namespace efasim {
namespace {

namespace fs = std::filesystem;
using srd::concat;

constexpr const char* remote_shell_variable = "EFASIM_RSH";

fs::path own_file() { return fs::read_symlink("/proc/self/exe"); }

// Beside the launcher in a build tree, or where the installation put it.
std::string find_preload() {
    const fs::path here = own_file().parent_path();
    const fs::path installed = here / SRD_LIBDIR_FROM_BINDIR / "efasim";
    for (const fs::path& directory : {here, installed}) {
        std::string library = (directory / EFASIM_PRELOAD).lexically_normal();
        if (!fs::exists(library)) continue;
        if (library.find_first_of(" :") == std::string::npos) return library;
        srd::refuse(EINVAL, "LD_PRELOAD cannot hold ", library, ", which has a space or a colon in it");
    }
    srd::refuse(ENOENT, EFASIM_PRELOAD, " is neither in ", here, " nor in ", installed);
}

// For lists with colons. A launch within a launch finds the entry there already.
void append_to(const char* variable, const std::string& entry) {
    const char* const before = std::getenv(variable);
    const std::string list = before ? before : "";
    if (list.find(entry) == std::string::npos)
        ::setenv(variable, (list.empty() ? entry : list + ':' + entry).c_str(), 1);
}

std::string write_host_file(const fs::path& path, unsigned hosts, std::string_view one_slot) {
    std::ofstream file(path);
    for (unsigned host = 0; host < hosts; ++host) file << host_prefix << host << one_slot << '\n';
    if (!file.flush()) srd::refuse(EIO, "cannot write ", path);
    ::chmod(path.c_str(), 0444);
    return path;
}

// Open MPI 4 and 5, and the launcher of MPICH and Intel MPI, then start a daemon on each host as they would
// in a cluster.
void offer_hosts_to_mpi(const fs::path& root, unsigned hosts) {
    const std::string shell = root / remote_shell_name;
    fs::create_symlink(own_file(), shell);
    const std::string open_mpi_hosts = write_host_file(root / "open-mpi-hosts", hosts, " slots=1");
    const std::string hydra_hosts = write_host_file(root / "hydra-hosts", hosts, ":1");
    using Variables = std::initializer_list<std::pair<const char*, std::string>>;
    for (const auto& [name, value] : Variables{{remote_shell_variable, shell},
                                               {"OMPI_MCA_plm_rsh_agent", shell},
                                               {"OMPI_MCA_orte_default_hostfile", open_mpi_hosts},
                                               {"PRTE_MCA_plm_ssh_agent", shell},
                                               {"PRTE_MCA_prte_default_hostfile", open_mpi_hosts},
                                               {"HYDRA_LAUNCHER", "rsh"},
                                               {"HYDRA_LAUNCHER_EXEC", shell},
                                               {"HYDRA_HOST_FILE", hydra_hosts}})
        ::setenv(name, value.c_str(), 1);
    // Unless the user says otherwise, ranks go round the hosts, and do not all bind to the first core.
    for (const auto& [name, value] :
         Variables{{"OMPI_MCA_rmaps_base_oversubscribe", "1"},
                   {"OMPI_MCA_rmaps_base_mapping_policy", "node"},
                   {"OMPI_MCA_hwloc_base_binding_policy", "none"},
                   {"PRTE_MCA_rmaps_default_mapping_policy", "node:oversubscribe"},
                   {"PRTE_MCA_hwloc_default_binding_policy", "none"}})
        ::setenv(name, value.c_str(), 0);
}

}  // namespace

void enter_launch(const fs::path& root, const Config& config) {
    append_to("LD_PRELOAD", find_preload());
    append_to("ASAN_OPTIONS", "verify_asan_link_order=0");
    ::setenv("EFASIM_HOST", concat(std::hex, srd::unguessable<std::uint64_t>()).c_str(), 1);
    ::setenv(Config::root_variable, root.c_str(), 1);
    for (const char* variable : {"SYSFS_PATH", hosts_variable, host_variable, remote_shell_variable})
        ::unsetenv(variable);
    if (config.hosts == 1) return;
    ::setenv(hosts_variable, concat(config.hosts).c_str(), 1);
    offer_hosts_to_mpi(root, config.hosts);
}

void move_to_host(const std::string& host) {
    if (!Ledger::current())
        srd::refuse(
            EINVAL,
            "--on works within a launch, as in: efasim --hosts 2 -- sh -c 'efasim --on host1 -- ...'");
    const unsigned hosts = Config::current().hosts, number = host_number(host).value_or(hosts);
    if (number >= hosts)
        srd::refuse(EINVAL, "'", host, "' is not a host of this launch, which has host0 to host", hosts - 1);
    if (number == 0)
        ::unsetenv(host_variable);
    else
        ::setenv(host_variable, concat(host_prefix, number).c_str(), 1);
}

}  // namespace efasim
