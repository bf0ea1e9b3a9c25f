//! Draws curves.

use super::curves::{Axis, Curves, Series, smoothed};
use super::style::{colour, is_touched};
use eframe::egui::{self, Ui};
use egui_plot::{GridInput, GridMark, HoverPosition, Legend, Line, LineStyle, Plot, PlotUi, Points};

/// Points in one line: about one a pixel.
const DETAIL: usize = 1200;

/// The plot of a run's losses.
pub(super) const LOSS: &str = "loss";
const SMOOTHING: f64 = 0.8;

#[derive(Clone, Copy)]
pub(super) struct View {
    pub axis: Axis,
    pub log: bool,
    pub smoothing: f64,
}

impl Default for View {
    fn default() -> Self {
        Self { axis: Axis::Step, log: false, smoothing: SMOOTHING }
    }
}

/// Grid lines at round values (1, 2 or 5 times a power of ten), at least `gaps` of the least spacing apart.
fn round_marks(GridInput { bounds: (low, high), base_step_size, .. }: GridInput, gaps: f64) -> Vec<GridMark> {
    let least = gaps * base_step_size;
    let power = 10f64.powf(least.log10().floor());
    let Some(step) = [1.0, 2.0, 5.0, 10.0].map(|digit| digit * power).into_iter().find(|&step| step >= least) else {
        return Vec::new();
    };
    // A mark fades with its step, so each claims the whole range.
    let mark = |index: i32| GridMark { value: ((low / step).ceil() + f64::from(index)) * step, step_size: high - low };
    (0..200).map(mark).take_while(|mark| mark.value <= high).collect()
}

impl View {
    pub fn controls(&mut self, ui: &mut Ui) {
        ui.selectable_value(&mut self.axis, Axis::Step, "By step");
        ui.selectable_value(&mut self.axis, Axis::Time, "By time");
        ui.checkbox(&mut self.log, "Log scale");
        let mut is_smooth = self.smoothing > 0.0;
        ui.checkbox(&mut is_smooth, "Smooth");
        self.smoothing = if is_smooth { SMOOTHING } else { 0.0 };
    }

    /// Each setting has a zoom of its own.
    fn plot(self, ui: &Ui, name: &str, height: f32) -> Plot<'static> {
        let value = move |y: f64| {
            let y = if self.log { 10f64.powf(y) } else { y };
            match y.abs() {
                0.0 => "0".to_owned(),
                ..0.001 => format!("{y:.1e}"),
                ..0.1 => format!("{y:.5}").trim_end_matches('0').to_owned(),
                100.0.. => format!("{y:.0}"),
                _ => format!("{y:.3}").trim_end_matches('0').trim_end_matches('.').to_owned(),
            }
        };
        let hover = move |at: &HoverPosition| {
            let HoverPosition::NearDataPoint { plot_name, position, .. } = at else { return None };
            let place = if self.axis == Axis::Step {
                format!("step {:.0}", position.x)
            } else {
                format!("{:.1} s", position.x)
            };
            Some(format!("{plot_name}\n{} at {place}", value(position.y)).trim().to_owned())
        };
        let plot = Plot::new((name, self.axis as usize, self.log))
            .height(height)
            .allow_scroll(false)
            .allow_axis_zoom_drag(!is_touched(ui))
            .sense(if is_touched(ui) { egui::Sense::click() } else { egui::Sense::click_and_drag() })
            .show_background(false)
            .grid_color(ui.visuals().widgets.inactive.bg_fill)
            .grid_spacing(22.0..=44.0)
            .x_grid_spacer(|input| round_marks(input, 3.0))
            .y_grid_spacer(|input| round_marks(input, 1.0))
            .x_axis_formatter(|mark, _| format!("{}", (mark.value * 1e3).round() / 1e3 + 0.0));
        plot.y_axis_min_width(34.0).y_axis_formatter(move |mark, _| value(mark.value)).label_formatter(hover)
    }

    fn points(self, plot: &PlotUi, series: &Series, detail: usize) -> Vec<[f64; 2]> {
        let visible = (!plot.auto_bounds().x).then(|| (plot.plot_bounds().min()[0], plot.plot_bounds().max()[0]));
        series.points(self.axis, visible, detail)
    }

    fn scaled(self, mut points: Vec<[f64; 2]>) -> Vec<[f64; 2]> {
        points.iter_mut().filter(|_| self.log).for_each(|point| point[1] = point[1].max(1e-12).log10());
        points
    }

    /// Training and validation loss. A lone run has a colour for each; several have one colour each.
    pub fn losses(self, ui: &mut Ui, name: &str, runs: &[&Curves], height: f32) {
        let plot = self
            .plot(ui, name, height)
            .legend(Legend::default().follow_insertion_order(true))
            .x_axis_label(if self.axis == Axis::Step { "step" } else { "seconds" });
        let is_empty = runs.iter().all(|run| run.step == 0);
        let frame = |plot: Plot<'static>| {
            plot.include_x(0.0).include_x(100.0).include_y(0.0).include_y(if self.log { 1.0 } else { 6.0 })
        };
        let plot = if is_empty { frame(plot) } else { plot };
        plot.show(ui, |plot| {
            for (index, run) in runs.iter().enumerate() {
                let (raw, held_out) =
                    (self.points(plot, &run.loss, DETAIL), self.scaled(self.points(plot, &run.validation, DETAIL / 4)));
                let (names, colours) = if runs.len() == 1 && name == LOSS {
                    (["training", "validation"], [0, 1])
                } else {
                    ([if run.name.is_empty() { "this run" } else { &run.name }; 2], [index; 2])
                };
                plot.line(
                    Line::new(names[0], self.scaled(smoothed(&raw, self.smoothing)))
                        .color(colour(colours[0]))
                        .width(2.0),
                );
                plot.line(Line::new("", self.scaled(raw)).color(colour(colours[0]).gamma_multiply(0.25)));
                if !held_out.is_empty() {
                    plot.line(
                        Line::new(names[1], held_out.clone())
                            .color(colour(colours[1]))
                            .style(LineStyle::dashed_dense())
                            .width(1.5),
                    );
                    plot.points(Points::new(names[1], held_out).color(colour(colours[1])).radius(3.0));
                }
            }
        });
    }

    pub fn small(self, ui: &mut Ui, name: &str, series: &[&Series]) {
        let linear = Self { log: false, ..self };
        let has_points = series.iter().any(|series| series.recent(1).is_some());
        linear.plot(ui, name, 96.0).include_x(0.0).include_y(0.0).show_axes(has_points).show_grid(has_points).show(
            ui,
            |plot| {
                for (index, series) in series.iter().enumerate() {
                    plot.line(Line::new("", linear.points(plot, series, DETAIL / 6)).color(colour(index)).width(1.5));
                }
            },
        );
    }
}
