//! The benchmark of engines: the same run on each, and the matmul ladder.

use super::App;
use super::curves::{Axis, Curves};
use super::plots::View;
use super::style::{caption, card, colour, heading, table};
use crate::Event;
use crate::app::Command;
use crate::app::state::Action;
use crate::bench::ladder::Rung;
use eframe::egui::{RichText, Sense, Ui, vec2};

#[derive(Default)]
pub(super) struct Benchmark {
    engines: Vec<Curves>,
    pub rungs: Vec<Rung>,
}

impl Benchmark {
    pub fn add(&mut self, engine: usize, event: Event, phases: Option<[f64; 4]>) {
        if let Event::Plan(plan) = &event {
            self.engines.push(Curves::named(&format!("{} {}", plan.device.to_uppercase(), plan.kernel)));
        }
        self.engines.get_mut(engine).into_iter().for_each(|engine| engine.add(event.clone(), phases));
    }
}

impl App {
    pub(super) fn benchmark_tab(&mut self, ui: &mut Ui) {
        card(ui, |ui| {
            heading(ui, "A benchmark of engines");
            caption(ui, "Twenty steps of the chosen model, on each engine in turn. Any run waits meanwhile.");
            if self.job_button(ui, Action::Benchmark, ["Run on each engine", "Stop benchmark"]) {
                self.benchmark = Benchmark::default();
                self.send(Command::Benchmark { setup: self.setup.clone() });
            }
            let engines = &self.benchmark.engines;
            View { axis: Axis::Time, log: false, smoothing: 0.0 }.losses(
                ui,
                "engines",
                &Vec::from_iter(engines),
                230.0,
            );
            let headings = ["Steps/s", "Forward", "Backward", "Final loss"].map(str::to_owned);
            table(ui, &headings, &Vec::from_iter(engines.iter().map(cells)), |ui, index| {
                ui.label(RichText::new(&engines[index].name).color(colour(index)));
            });
        });
        card(ui, |ui| {
            heading(ui, "Where the speed comes from");
            caption(ui, "One of GPT-2's products, as each technique is added. Every result is checked.");
            let fastest = self.benchmark.rungs.iter().fold(0.0, |fastest, rung| rung.gflops.max(fastest));
            ui.spacing_mut().item_spacing.y = 3.0;
            for Rung { rung, gflops, gain, .. } in &self.benchmark.rungs {
                ui.label(format!("{rung}: {gflops:.1} GFLOP/s ({gain:.0}×)"));
                let width = (ui.available_width() * (gflops / fastest) as f32).max(2.0);
                let (bar, _) = ui.allocate_exact_size(vec2(width, 10.0), Sense::hover());
                ui.painter().rect_filled(bar, 3, colour(usize::from(rung.starts_with("GPU"))));
                ui.add_space(4.0);
            }
        });
    }
}

fn cells(engine: &Curves) -> Vec<String> {
    let (Some(ms), Some([forward, loss, backward, _]), Some(last)) =
        (engine.step_ms.recent(10), engine.phases, engine.loss.recent(1))
    else {
        return Vec::new();
    };
    vec![
        format!("{:.2}", 1e3 / ms),
        format!("{:.1} ms", forward * 1e3),
        format!("{:.1} ms", (loss + backward) * 1e3),
        format!("{last:.4}"),
    ]
}
