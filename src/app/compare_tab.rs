//! The Compare tab: the same run on each engine, and the matmul ladder.

use super::App;
use super::curves::Axis;
use super::plots::View;
use super::protocol::{Activity, Command};
use super::style::{caption, card, colour, primary};
use eframe::egui::{self, RichText, Sense, Ui, vec2};

impl App {
    pub(super) fn compare_tab(&mut self, ui: &mut Ui) {
        card(ui, |ui| {
            ui.horizontal_wrapped(|ui| {
                if self.activity == Activity::Comparing {
                    ui.button("Stop comparing").clicked().then(|| self.link.send(Command::Stop));
                } else if ui
                    .add_enabled(
                        matches!(self.activity, Activity::Idle | Activity::Paused),
                        primary("Run on each engine"),
                    )
                    .clicked()
                {
                    (self.engines, self.rungs, self.error) = Default::default();
                    self.link.send(Command::Compare { setup: self.setup.clone() });
                }
                caption(ui, "Twenty steps of the chosen model, on each engine in turn. Pause any run first.");
            });
            View { axis: Axis::Time, log: false, smoothing: 0.0 }.losses(
                ui,
                "engines",
                &self.engines.iter().collect::<Vec<_>>(),
                230.0,
            );
            egui::ScrollArea::horizontal()
                .show(ui, |ui| egui::Grid::new("engines").spacing([28.0, 2.0]).show(ui, |ui| self.engine_table(ui)));
        });
        card(ui, |ui| {
            ui.strong("Where the speed comes from");
            caption(ui, "One of GPT-2's products, in GFLOP/s, as each technique is added. Every result is checked.");
            let fastest = self.rungs.iter().fold(0.0, |fastest, rung| rung.gflops.max(fastest));
            let room = (ui.available_width() - 290.0).max(40.0);
            egui::Grid::new("ladder").spacing([12.0, 2.0]).show(ui, |ui| {
                for rung in &self.rungs {
                    ui.label(&rung.rung);
                    ui.horizontal(|ui| {
                        let (bar, _) = ui.allocate_exact_size(
                            vec2((room * (rung.gflops / fastest) as f32).max(2.0), 14.0),
                            Sense::hover(),
                        );
                        ui.painter().rect_filled(bar, 3, colour(usize::from(rung.rung.starts_with("GPU"))));
                        caption(ui, format!("{:.1}  ({:.0}×)", rung.gflops, rung.gain));
                    });
                    ui.end_row();
                }
            });
        });
    }

    fn engine_table(&self, ui: &mut Ui) {
        ["Engine", "Steps/s", "Forward", "Backward", "Final loss"]
            .into_iter()
            .for_each(|heading| _ = caption(ui, heading));
        ui.end_row();
        for (index, engine) in self.engines.iter().enumerate() {
            ui.label(RichText::new(&engine.name).color(colour(index)));
            if let (Some(ms), Some([forward, loss, backward, _]), Some(last)) =
                (engine.step_ms.recent(10), engine.phases, engine.loss.recent(1))
            {
                let cells = [
                    format!("{:.2}", 1e3 / ms),
                    format!("{:.1} ms", forward * 1e3),
                    format!("{:.1} ms", (loss + backward) * 1e3),
                    format!("{last:.4}"),
                ];
                cells.into_iter().for_each(|cell| _ = ui.label(cell));
            }
            ui.end_row();
        }
    }
}
