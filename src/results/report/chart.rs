//! One chart as SVG. Users' text is only in its legend, which the page escapes.

use plotters::prelude::*;
use serde::Serialize;

const SIZE: (u32, u32) = (520, 290);
const MOST_POINTS: usize = 400;
/// Paul Tol's muted scheme, which readers with any common colour blindness tell apart.
const COLOURS: [u32; 9] =
    [0x332288, 0xCC6677, 0x117733, 0x88CCEE, 0x882255, 0xDDCC77, 0x44AA99, 0xAA4499, 0x999933];

#[derive(Clone, Copy, PartialEq)]
pub enum Scale {
    /// Steps, slots or the numbers of some values, with the points joined or not.
    Whole {
        joined: bool,
    },
    Linear,
    Logarithmic,
}

#[derive(Serialize)]
pub struct Chart {
    title: String,
    across: String,
    svg: String,
    /// Each series's colour and name.
    legend: Vec<(String, String)>,
}

pub type Series = (String, Vec<(f64, f64)>);

fn tick(value: f64) -> String {
    match value.abs() {
        size if size < 1e-12 => "0".into(),
        1e-2..1e6 => format!("{value:.3}").trim_end_matches('0').trim_end_matches('.').into(),
        _ => format!("{value:.1e}"),
    }
}

fn padded(values: impl Iterator<Item = f64> + Clone, share: f64) -> std::ops::Range<f64> {
    let (low, high) =
        (values.clone().fold(f64::INFINITY, f64::min), values.fold(f64::NEG_INFINITY, f64::max));
    let room =
        if high - low > 1e-9 * high.abs() { (high - low) * share } else { (high.abs() * 0.1).max(1e-9) };
    low - room..high + room
}

impl Chart {
    /// `None` if there is no point to draw.
    pub fn new(title: &str, across: &str, scale: Scale, mut series: Vec<Series>) -> Option<Self> {
        for (_, points) in &mut series {
            points.retain(|(x, y)| x.abs() < 1e30 && y.abs() < 1e30);
            points.iter_mut().filter(|_| scale == Scale::Logarithmic).for_each(|(x, _)| *x = x.log10());
        }
        series.retain(|(_, points)| !points.is_empty());
        let svg = (!series.is_empty()).then(|| draw(scale, &series).ok())??;
        let named = series.into_iter().zip(COLOURS.iter().cycle()).filter(|((name, _), _)| !name.is_empty());
        let legend = named.map(|((name, _), colour)| (format!("#{colour:06x}"), name)).collect();
        Some(Self { title: title.into(), across: across.into(), svg, legend })
    }
}

fn draw(scale: Scale, series: &[Series]) -> Result<String, Box<dyn std::error::Error>> {
    let (mut svg, all, joined) =
        (String::new(), series.iter().flat_map(|(_, points)| points), scale == Scale::Whole { joined: true });
    {
        let area = SVGBackend::with_string(&mut svg, SIZE).into_drawing_area();
        let (across, up) = (
            padded(all.clone().map(|point| point.0), if joined { 0.02 } else { 0.12 }),
            padded(all.map(|point| point.1), 0.06),
        );
        let mut chart = ChartBuilder::on(&area)
            .margin(10)
            .x_label_area_size(22)
            .y_label_area_size(52)
            .build_cartesian_2d(across, up)?;
        let label = |&x: &f64| match scale {
            Scale::Whole { .. } if (x - x.round()).abs() > 1e-6 => String::new(),
            Scale::Logarithmic => tick(10f64.powf(x)),
            _ => tick(x),
        };
        let (grid, grey) = (RGBColor(230, 230, 230), RGBColor(110, 110, 110));
        let mut mesh = chart.configure_mesh();
        mesh.x_labels(8).y_labels(6).max_light_lines(0).bold_line_style(grid).axis_style(grid);
        mesh.label_style(("sans-serif", 15, &grey))
            .x_label_formatter(&label)
            .y_label_formatter(&|&y| tick(y))
            .draw()?;
        for ((_, points), colour) in series.iter().zip(COLOURS.iter().cycle()) {
            let [_, red, green, blue] = colour.to_be_bytes();
            let colour = RGBColor(red, green, blue);
            // A line between just a first and a last figure would invent the way.
            if joined && points.len() > 2 {
                let mean = |some: &[(f64, f64)]| {
                    some.iter().fold((0.0, 0.0), |sum, (x, y)| {
                        (sum.0 + x / some.len() as f64, sum.1 + y / some.len() as f64)
                    })
                };
                chart.draw_series(LineSeries::new(
                    points.chunks(points.len().div_ceil(MOST_POINTS)).map(mean),
                    colour.stroke_width(2),
                ))?;
            }
            if !joined || points.len() <= 32 {
                chart.draw_series(
                    points.iter().map(|&point| Circle::new(point, 4, colour.mix(0.85).filled())),
                )?;
            }
        }
        area.present()?;
    }
    Ok(svg)
}
