// A sweep as SVG. It has no background, and its colours have enough contrast on both white and black.
#include <algorithm>
#include <cmath>
#include <sstream>

#include "report.hpp"

namespace bench {
namespace {

constexpr double page_width = 880, page_height = 400;
constexpr double panel_top = 84, panel_width = 350, panel_height = 260;
constexpr const char* ink = "#737c87";

// Lines differ in their dashes too, for readers who cannot tell the colours apart.
constexpr std::array colours{"#2f81f7", "#d1690a", "#2a9d52", "#a56be0", "#d6508f", "#14989f"};
constexpr std::array dashes{"none", "7 4", "2 3", "9 3 2 3", "12 4"};

std::string escaped(const std::string& text) {
    std::string markup;
    for (const char c : printable(text))
        markup += c == '<' ? "&lt;" : c == '>' ? "&gt;" : c == '&' ? "&amp;" : std::string(1, c);
    return markup;
}

struct Point {
    double x, y;
};

// One provider's medians, by size.
struct Series {
    std::string name;
    std::vector<Point> latency, bandwidth;
};

std::vector<Series> series_of(const Comparison& comparison) {
    std::vector<Series> all;
    for (const std::string& provider : comparison.plan.providers) all.push_back({provider});
    all.push_back({"UCX"});
    for (const Row& row : comparison.rows) {
        const auto add = [&](Series& series, const Cell& cell) {
            const auto median = cell.median();
            if (!median || row.network != Network::plain || row.job.size == 0) return;
            (row.metric == Metric::bandwidth ? series.bandwidth : series.latency)
                .push_back({static_cast<double>(row.job.size), *median});
        };
        for (std::size_t i = 0; i < row.cells.size(); ++i) add(all[i], row.cells[i]);
        if (const Cell* ucx = row.best_ucx()) add(all.back(), *ucx);
    }
    if (comparison.plan.ucx.empty()) all.pop_back();
    for (Series& series : all)
        if (series.latency.empty() && series.bandwidth.empty()) series.name += " (no figures)";
    return all;
}

struct Axis {
    std::vector<double> ticks;  // the first and the last are its ends
    bool logarithmic;

    double share(double value) const {
        const auto scaled = [&](double v) { return logarithmic ? std::log(v) : v; };
        return (scaled(value) - scaled(ticks.front())) / (scaled(ticks.back()) - scaled(ticks.front()));
    }
};

// Powers of `base`, at most eight of them.
Axis logarithmic_axis(double least, double most, double base) {
    const auto exponent = [&](double value) { return std::log2(value) / std::log2(base); };
    const int first = static_cast<int>(std::floor(exponent(least)));
    const int span = std::max(1, static_cast<int>(std::ceil(exponent(most))) - first);
    const int step = (span + 6) / 7;
    Axis axis{{}, true};
    for (int i = 0; i < span; i += step) axis.ticks.push_back(std::pow(base, first + i));
    if (span % step != 0) axis.ticks.pop_back();  // too near the end
    axis.ticks.push_back(std::pow(base, first + span));
    return axis;
}

Axis linear_axis(double most) {
    double step = std::pow(10, std::floor(std::log10(most / 6)));
    for (const double factor : {2.0, 2.5, 2.0})
        if (6 * step < most) step *= factor;
    Axis axis{{0}, false};
    while (axis.ticks.back() < most) axis.ticks.push_back(step * static_cast<double>(axis.ticks.size()));
    return axis;
}

class Drawing {
public:
    explicit Drawing(std::ostream& out) : out_(out) {}

    void text(Point at, const std::string& words, const char* style) {
        out_ << "<text x='" << at.x << "' y='" << at.y << "' " << style << '>' << escaped(words)
             << "</text>\n";
    }

    void line(const std::vector<Point>& points, std::size_t series) {
        const char* colour = colours[series % colours.size()];
        out_ << "<polyline fill='none' stroke-width='2' stroke='" << colour << "' stroke-dasharray='"
             << dashes[series % dashes.size()] << "' points='";
        for (const Point& point : points) out_ << point.x << ',' << point.y << ' ';
        out_ << "'/>\n";
    }

    void dot(Point at, std::size_t series) {
        out_ << "<circle r='2.5' cx='" << at.x << "' cy='" << at.y << "' fill='"
             << colours[series % colours.size()] << "'/>\n";
    }

    void grid_line(Point from, Point to) {
        out_ << "<path stroke='" << ink << "' stroke-opacity='0.3' d='M" << from.x << ',' << from.y << 'L'
             << to.x << ',' << to.y << "'/>\n";
    }

private:
    std::ostream& out_;
};

void draw_legend(Drawing& drawing, const std::vector<Series>& all) {
    constexpr double sample = 36, letter = 8, height = 22;
    double x = 60;
    for (std::size_t i = 0; i < all.size(); ++i) {
        drawing.line({{x, height}, {x + sample, height}}, i);
        drawing.text({x + sample + letter, height + 4}, all[i].name, "font-size='14'");
        x += sample + letter * static_cast<double>(all[i].name.size() + 4);
    }
}

void draw_panel(Drawing& drawing, double left, const std::vector<Series>& all, Metric metric) {
    const bool bandwidth = metric == Metric::bandwidth;
    const auto points = bandwidth ? &Series::bandwidth : &Series::latency;
    Point least{HUGE_VAL, HUGE_VAL}, most{0, 0};
    for (const Series& series : all)
        for (const Point& point : series.*points) {
            least = {std::min(least.x, point.x), std::min(least.y, point.y)};
            most = {std::max(most.x, point.x), std::max(most.y, point.y)};
        }
    if (most.x == 0) return;

    const Axis across = logarithmic_axis(least.x, most.x, 2);
    const Axis up = bandwidth ? linear_axis(most.y) : logarithmic_axis(least.y, most.y, 10);
    const double bottom = panel_top + panel_height;
    const auto x_of = [&](double size) { return std::round(left + panel_width * across.share(size)); };
    const auto y_of = [&](double value) {
        return std::round(10 * (bottom - panel_height * up.share(value))) / 10;
    };

    drawing.text(
        {left, panel_top - 16},
        bandwidth ? "Bandwidth in GB/s (higher is better)" : "Latency in microseconds (lower is better)",
        "font-size='14' font-weight='bold'");
    for (const double size : across.ticks) {
        drawing.grid_line({x_of(size), panel_top}, {x_of(size), bottom});
        drawing.text({x_of(size), bottom + 18}, format_size(static_cast<std::uint64_t>(size)),
                     "text-anchor='middle'");
    }
    for (const double value : up.ticks) {
        std::ostringstream label;
        label << value;
        drawing.grid_line({left, y_of(value)}, {left + panel_width, y_of(value)});
        drawing.text({left - 8, y_of(value) + 4}, label.str(), "text-anchor='end'");
    }
    for (std::size_t i = all.size(); i-- != 0;) {  // the first provider goes on top
        std::vector<Point> placed;
        for (const Point& point : all[i].*points) placed.push_back({x_of(point.x), y_of(point.y)});
        std::sort(placed.begin(), placed.end(), [](Point a, Point b) { return a.x < b.x; });
        drawing.line(placed, i);
        for (const Point& point : placed) drawing.dot(point, i);
    }
}

}  // namespace

void write_plot(std::ostream& out, const Comparison& comparison) {
    out << "<svg xmlns='http://www.w3.org/2000/svg' width='" << page_width << "' height='" << page_height
        << "' viewBox='0 0 " << page_width << ' ' << page_height
        << "' font-family='sans-serif' font-size='12' fill='" << ink
        << "'>\n<title>Latency and bandwidth by message size</title>\n";
    Drawing drawing(out);
    const std::vector<Series> all = series_of(comparison);
    draw_legend(drawing, all);
    draw_panel(drawing, 60, all, Metric::mean_time);
    draw_panel(drawing, 495, all, Metric::bandwidth);
    drawing.text({page_width / 2, page_height - 10},
                 std::string(comparison.plan.cold ? "Cold" : "Tagged") +
                     " messages by size: " + caption_of(comparison),
                 "text-anchor='middle'");
    out << "</svg>\n";
}

}  // namespace bench
