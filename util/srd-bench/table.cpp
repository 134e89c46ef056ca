#include <algorithm>
#include <cmath>
#include <iomanip>
#include <iostream>
#include <map>
#include <sstream>

#include "report.hpp"

namespace bench {
namespace {

using Line = std::vector<std::string>;

// Three significant digits, and never an exponent.
std::string figure(std::optional<double> value, const char* suffix = "") {
    if (!value) return "-";
    const int decimals =
        *value > 0 ? std::clamp(2 - static_cast<int>(std::floor(std::log10(*value))), 0, 6) : 0;
    std::ostringstream text;
    text << std::fixed << std::setprecision(decimals) << *value << suffix;
    return text.str();
}

void print_fields(const Line& fields) {
    for (const std::string& field : fields) std::cout << std::setw(11) << field;
    std::cout << std::endl;
}

// The first column is aligned to the left and the rest to the right.
void print_aligned(const std::vector<Line>& lines) {
    std::vector<std::size_t> widths(lines.front().size());
    for (const Line& line : lines)
        for (std::size_t i = 0; i < line.size(); ++i) widths[i] = std::max(widths[i], line[i].size());
    std::cout << '\n';
    for (const Line& line : lines) {
        std::cout << line[0] << std::string(widths[0] - line[0].size(), ' ');
        for (std::size_t i = 1; i < line.size(); ++i)
            std::cout << std::string(3 + widths[i] - line[i].size(), ' ') << line[i];
        std::cout << '\n';
    }
}

Line medians(const Row& row) {
    Line line{row.label + " (" + unit_of(row.metric) + ")"};
    for (const Cell& cell : row.cells) line.push_back(figure(cell.median()));
    return line;
}

// Each column's rate with this row's threads, over its rate with one.
Line thread_ratios(const Comparison& comparison, const Row& row) {
    Line line{std::to_string(row.job.threads) + " threads over 1"};
    for (std::size_t i = 0; i < row.cells.size(); ++i) line.push_back(figure(comparison.growth(row, i), "x"));
    if (!row.baseline) return line;
    if (row.cells.size() > 1) line.emplace_back();  // under the advantage
    line.push_back(figure(comparison.growth_of_baseline(row), "x"));
    return line;
}

// Why a figure is missing, or what it is really of.
std::string note_on(const std::string& name, const Cell& cell) {
    if (cell.failure) return name + ": " + cell.failure->what();
    const bool renamed = !cell.resolved_provider.empty() && cell.resolved_provider != name;
    return renamed ? name + " ran as " + cell.resolved_provider : "";
}

// Each note is given once, with the rows that it is about unless it is about them all.
void print_notes(const Comparison& comparison) {
    std::map<std::string, Line> labels_by_note;
    for (const Row& row : comparison.rows)
        for (std::size_t i = 0; i < row.cells.size(); ++i)
            labels_by_note[note_on(comparison.plan.providers[i], row.cells[i])].push_back(row.label);
    for (const Row& row : comparison.rows)
        if (row.baseline && row.baseline->failure)
            labels_by_note[note_on("baseline", *row.baseline)].push_back(row.label);
    for (const Row& row : comparison.rows)
        for (const Cell& cell : row.ucx) {
            const bool tuned = &cell == row.best_ucx() && !cell.failure && !cell.name.empty();
            Line& labels = labels_by_note[tuned ? "UCX did best with " + cell.name : note_on("UCX", cell)];
            if (labels.empty() || labels.back() != row.label) labels.push_back(row.label);
        }
    for (const Row& row : comparison.limits)
        labels_by_note[note_on("limit", row.cells.front())].push_back(row.label);
    labels_by_note.erase("");

    if (!labels_by_note.empty()) std::cout << '\n';
    for (const auto& [note, labels] : labels_by_note) {
        std::cout << printable(note);
        if (labels.size() < comparison.rows.size())
            for (const std::string& label : labels) std::cout << " [" << label << ']';
        std::cout << '\n';
    }
}

// `closeness` is that of all its rounds, if they were chosen by it.
void print_rows(const Comparison& comparison, std::optional<Closeness> closeness) {
    const ComparisonPlan& plan = comparison.plan;
    const std::string title = closeness ? std::string("Cores ") + name_of(*closeness) : "";
    Line heading{title};
    for (const std::string& provider : plan.providers) heading.push_back(printable(provider));
    const bool has_peers = plan.providers.size() > 1;
    if (plan.growth || has_peers) heading.push_back(heading[1] + (plan.growth ? " growth" : " advantage"));
    if (!plan.baseline.empty()) heading.insert(heading.end(), {"baseline", "over baseline"});
    if (!plan.ucx.empty()) heading.insert(heading.end(), {"UCX", "over UCX"});
    if (closeness) heading.insert(heading.end(), {"runs", "apart (ns)"});
    std::vector<Line> lines{heading};
    for (const Row& row : comparison.rows) {
        lines.push_back(medians(row));
        if (plan.growth || has_peers)
            lines.back().push_back(figure(plan.growth ? comparison.growth(row, 0) : row.advantage(), "x"));
        if (row.baseline)
            lines.back().insert(lines.back().end(),
                                {figure(row.baseline->median()), figure(row.advantage_over_baseline(), "x")});
        if (const Cell* ucx = row.best_ucx())
            lines.back().insert(lines.back().end(),
                                {figure(ucx->median()), figure(row.advantage_over_ucx(), "x")});
        if (!closeness) continue;
        lines.back().resize(heading.size() - 2);
        lines.back().insert(lines.back().end(), {std::to_string(row.runs()), figure(row.distance_ns())});
    }
    for (const Row& row : comparison.rows)
        if (row.job.threads > 1) lines.push_back(thread_ratios(comparison, row));
    if (!comparison.rows.empty()) print_aligned(lines);
    if (const Row* worst = comparison.shows_growth() ? nullptr : comparison.worst())
        std::cout << "The worst is " << figure(worst->advantage(), "x") << ": " << worst->label << '\n';

    if (!comparison.limits.empty()) {
        lines = {{title, "limit"}};
        for (const Row& row : comparison.limits) lines.push_back(medians(row));
        print_aligned(lines);
    }
}

}  // namespace

void print_heading(const Measurement& first, const JobPlacement& placement) {
    const Test test = first.job.test;
    std::cout << name_of(test) << " over " << first.result.provider << ", libfabric " << libfabric_version()
              << ", " << placement.description() << '\n';
    print_fields(is_round_trip(test) ? Line{"size", "mean us", "p50 us", "p99 us"}
                                     : Line{"size", "M/s", "GB/s"});
}

void print_line(const Measurement& measurement) {
    const Figures& figures = measurement.result.figures;
    const std::uint64_t size = measurement.job.size;
    if (is_round_trip(measurement.job.test))
        print_fields(
            {format_size(size), figure(figures.mean_us), figure(figures.p50_us), figure(figures.p99_us)});
    else
        print_fields({format_size(size), figure(figures.million_per_second()),
                      figure(figures.gigabytes_per_second(size))});
}

std::string caption_of(const Comparison& comparison) {
    const unsigned rounds = comparison.plan.rounds;
    std::string caption = "libfabric " + libfabric_version() + ", " + comparison.placement.description() +
                          ", median of " + std::to_string(rounds) + (rounds == 1 ? " round" : " rounds");
    for (const Closeness closeness : {Closeness::near, Closeness::far}) {
        std::size_t count = 0;
        for (const Row& row : comparison.rows) count += row.when(closeness).runs();
        if (count > 0)
            caption += ", " + std::to_string(100 * count / (rounds * comparison.rows.size())) + "% " +
                       name_of(closeness);
    }
    return caption;
}

void print_table(const Comparison& comparison) {
    std::cout << caption_of(comparison) << '\n';
    if (comparison.shows_growth() || !comparison.rows.front().distance_ns()) {
        print_rows(comparison, std::nullopt);
    } else {
        Comparison rest = comparison;
        for (const Closeness closeness : {Closeness::near, Closeness::far})
            print_rows(comparison.when(closeness), closeness);
        const auto is_shown = [](const Row& row) {
            return row.when(Closeness::near).runs() + row.when(Closeness::far).runs() > 0;
        };
        std::erase_if(rest.rows, is_shown);
        std::erase_if(rest.limits, is_shown);
        print_rows(rest, Closeness::unsteady);
    }
    print_notes(comparison);
}

void print_table(const RegistrationReport& report) {
    std::cout << "registration by " << report.strategy << "; medians, in us, on touched memory\n";
    const auto amount = [](std::uint64_t bytes) { return bytes == 0 ? "none" : format_size(bytes); };
    std::vector<Line> lines{
        {"", "huge pages", "pinned", "VmPin", "register", "release", "cache miss", "cache hit"}};
    std::map<std::string, std::string> labels_by_note;
    for (const RegistrationRow& row : report.rows) {
        const std::string label = row.mapping + (", " + format_size(row.size));
        lines.push_back({label, amount(row.huge_bytes), row.pinned ? "yes" : "no", amount(row.vm_pin_bytes),
                         figure(row.register_us), figure(row.release_us), figure(row.miss_us),
                         figure(row.hit_us)});
        if (!row.note.empty()) labels_by_note[row.note] += " [" + label + ']';
    }
    print_aligned(lines);
    if (!labels_by_note.empty()) std::cout << '\n';
    for (const auto& [note, labels] : labels_by_note) std::cout << note << labels << '\n';
    const auto uncounted = [](const RegistrationRow& row) { return row.pinned && row.vm_pin_bytes == 0; };
    if (std::any_of(report.rows.begin(), report.rows.end(), uncounted))
        std::cout << "VmPin missed pages that were pinned, as it may for a process with CAP_IPC_LOCK\n";
}

}  // namespace bench
