//! One chart as SVG. plotters escapes the tick labels, and the page's template escapes the legend.

use std::ops::Range;

use plotters::coord::ranged1d::{DefaultFormatting, KeyPointHint};
use plotters::coord::types::RangedCoordf64;
use plotters::prelude::*;
use serde::Serialize;

const SIZE: (u32, u32) = (440, 270);
const MAX_POINTS: usize = 200;
const MAX_TICKS: usize = 6;
/// The characters that fit under a chart, for all its named ticks together.
const MAX_LABEL_CHARS: usize = 54;
/// Paul Tol's muted palette, which is safe for the common kinds of colour blindness.
pub const COLOURS: [u32; 9] =
    [0x332288, 0xCC6677, 0x117733, 0x88CCEE, 0x882255, 0xDDCC77, 0x44AA99, 0xAA4499, 0x999933];

#[derive(Clone, Copy, PartialEq)]
pub enum Scale<'a> {
    /// Integers, such as steps or tokens.
    Integer,
    Linear,
    Logarithmic,
    /// Categories, placed at 0, 1, 2 and so on.
    Named(&'a [String]),
}

#[derive(Serialize)]
pub struct Chart {
    title: String,
    x_label: String,
    svg: String,
    /// Each series's colour and name.
    legend: Vec<(String, String)>,
}

pub type Point = (f64, f64);

#[derive(Clone, Default)]
pub struct Series {
    pub name: String,
    pub line: Vec<Point>,
    pub dots: Vec<Point>,
    /// The lower and the upper edge of a band around the line.
    pub band: [Vec<Point>; 2],
}

impl Series {
    /// Short curves get dots. Two points get no line, since it would suggest values that were never measured.
    pub fn curve(name: String, points: Vec<Point>) -> Self {
        let dots = if points.len() <= 32 { points.clone() } else { Vec::new() };
        Self { name, dots, line: if points.len() > 2 { points } else { Vec::new() }, ..Self::default() }
    }

    fn parts(&mut self) -> impl Iterator<Item = &mut Vec<Point>> {
        [&mut self.line, &mut self.dots].into_iter().chain(&mut self.band)
    }
}

fn tick_label(value: f64) -> String {
    let plain = |value: f64| format!("{value:.4}").trim_end_matches('0').trim_end_matches('.').to_owned();
    match value.abs() {
        size if size < 1e-12 => "0".into(),
        1e-3..1e4 => plain(value),
        1e4..1e6 => plain(value / 1e3) + "k",
        1e6..1e9 => plain(value / 1e6) + "M",
        _ => format!("{value:.1e}").replace(".0e", "e"),
    }
}

/// The range of the values, widened by `share` at each end.
fn padded(values: impl Iterator<Item = f64> + Clone, share: f64) -> Range<f64> {
    let (low, high) =
        (values.clone().fold(f64::INFINITY, f64::min), values.fold(f64::NEG_INFINITY, f64::max));
    let room =
        if high - low > 1e-9 * high.abs() { (high - low) * share } else { (high.abs() * 0.1).max(1e-9) };
    low - room..high + room
}

/// The x-axis, with custom ticks.
struct Axis {
    line: RangedCoordf64,
    ticks: Vec<f64>,
}

impl Ranged for Axis {
    type FormatOption = DefaultFormatting;
    type ValueType = f64;

    fn map(&self, value: &f64, limit: (i32, i32)) -> i32 {
        self.line.map(value, limit)
    }

    fn key_points<Hint: KeyPointHint>(&self, hint: Hint) -> Vec<f64> {
        if hint.max_num_points() == 0 { Vec::new() } else { self.ticks.clone() }
    }

    fn range(&self) -> Range<f64> {
        self.line.range()
    }
}

impl Axis {
    /// Where only a few values were tried, those are the ticks.
    fn new(scale: Scale, mut xs: Vec<f64>) -> Self {
        xs.sort_by(f64::total_cmp);
        xs.dedup();
        let range = match scale {
            Scale::Named(names) => -0.5..names.len() as f64 - 0.5,
            _ => padded(xs.iter().copied(), 0.05),
        };
        let line = RangedCoordf64::from(range.clone());
        let are_apart = xs.windows(2).all(|pair| pair[1] - pair[0] > 0.11 * (range.end - range.start));
        let mut ticks = match scale {
            Scale::Named(names) => (0..names.len()).map(|index| index as f64).collect(),
            Scale::Logarithmic | Scale::Linear
                if are_apart && xs.iter().all(|&x| scale.label(x).len() <= 6) =>
            {
                xs
            }
            Scale::Logarithmic => {
                let decades = range.start.floor() as i32..=range.end.ceil() as i32;
                let factors: &[f64] = if range.end - range.start < 3.0 { &[1.0, 3.0] } else { &[1.0] };
                decades
                    .flat_map(|decade| factors.iter().map(move |factor| f64::from(decade) + factor.log10()))
                    .collect()
            }
            Scale::Integer | Scale::Linear => line.key_points(MAX_TICKS),
        };
        ticks.retain(|x| range.contains(x) && (scale != Scale::Integer || (x - x.round()).abs() < 1e-6));
        let step =
            if matches!(scale, Scale::Named(_)) { 1 } else { ticks.len().div_ceil(MAX_TICKS + 2).max(1) };
        Self { line, ticks: ticks.into_iter().step_by(step).collect() }
    }
}

impl Scale<'_> {
    fn label(self, x: f64) -> String {
        match self {
            Self::Logarithmic => tick_label(10f64.powf(x)),
            Self::Named(names) => {
                let name = &names[x as usize];
                let room = (MAX_LABEL_CHARS / names.len()).max(2);
                if name.chars().count() > room {
                    name.chars().take(room - 1).chain(['…']).collect()
                } else {
                    name.clone()
                }
            }
            Self::Integer | Self::Linear => tick_label(x),
        }
    }
}

impl Chart {
    /// `None` if there is no point to draw.
    pub fn new(title: &str, x_label: &str, scale: Scale, mut series: Vec<Series>) -> Option<Self> {
        for points in series.iter_mut().flat_map(Series::parts) {
            points.retain(|(x, y)| x.abs() < 1e30 && y.abs() < 1e30);
            if scale == Scale::Logarithmic {
                points.iter_mut().for_each(|(x, _)| *x = x.log10());
            }
        }
        series.retain(|series| !series.line.is_empty() || !series.dots.is_empty());
        if series.is_empty() {
            return None;
        }
        let svg = draw(scale, &mut series).ok()?;
        let named =
            series.into_iter().zip(COLOURS.iter().cycle()).filter(|(series, _)| !series.name.is_empty());
        let legend = named.map(|(series, colour)| (format!("#{colour:06x}"), series.name)).collect();
        let x_label =
            if scale == Scale::Logarithmic { format!("{x_label}, on a log scale") } else { x_label.into() };
        Some(Self { title: title.into(), x_label, svg, legend })
    }
}

/// Downsamples a long curve by averaging consecutive points.
fn downsampled(points: &[Point]) -> impl DoubleEndedIterator<Item = Point> {
    points.chunks(points.len().div_ceil(MAX_POINTS).max(1)).map(|some| {
        let count = some.len() as f64;
        some.iter().fold((0.0, 0.0), |sum, (x, y)| (sum.0 + x / count, sum.1 + y / count))
    })
}

fn draw(scale: Scale, series: &mut [Series]) -> Result<String, Box<dyn std::error::Error>> {
    let all =
        Vec::from_iter(series.iter_mut().flat_map(Series::parts).flat_map(|points| points.iter().copied()));
    let mut svg = String::new();
    {
        let area = SVGBackend::with_string(&mut svg, SIZE).into_drawing_area();
        let x_axis = Axis::new(scale, all.iter().map(|point| point.0).collect());
        let mut chart = ChartBuilder::on(&area)
            .margin(10)
            .x_label_area_size(22)
            .y_label_area_size(42)
            .build_cartesian_2d(x_axis, padded(all.iter().map(|point| point.1), 0.06))?;
        let (grid, grey) = (RGBColor(230, 230, 230), RGBColor(100, 100, 100));
        let mut mesh = chart.configure_mesh();
        mesh.y_labels(MAX_TICKS).max_light_lines(0).bold_line_style(grid).axis_style(grid);
        mesh.label_style(("sans-serif", 16, &grey))
            .x_label_formatter(&|&x| scale.label(x))
            .y_label_formatter(&|&y| tick_label(y))
            .draw()?;
        // The first series ends up on top.
        for (index, Series { line, dots, band: [low, high], .. }) in series.iter().enumerate().rev() {
            let [_, red, green, blue] = COLOURS[index % COLOURS.len()].to_be_bytes();
            let colour = RGBColor(red, green, blue);
            if low.len() > 2 {
                let edge = Vec::from_iter(downsampled(low).chain(downsampled(high).rev()));
                chart.draw_series([Polygon::new(edge, colour.mix(0.2).filled())])?;
            }
            chart.draw_series(LineSeries::new(downsampled(line), colour.stroke_width(2)))?;
            chart.draw_series(dots.iter().map(|&point| Circle::new(point, 3, colour.mix(0.6).filled())))?;
        }
        area.present()?;
    }
    Ok(svg)
}
