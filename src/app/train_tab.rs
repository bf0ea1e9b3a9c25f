//! The Train tab: a run's figures, curves and samples.

use super::App;
use super::curves::{Curves, Series};
use super::style::{caption, card, colour, duration, flow};
use eframe::egui::{self, RichText, Sense, Ui, vec2};

impl App {
    pub(super) fn train_tab(&mut self, ui: &mut Ui, height: f32) {
        let own = Some(&self.run).filter(|run| run.plan.is_some() || self.followed.is_empty());
        let runs: Vec<_> = own.into_iter().chain(&self.followed).collect();
        figures(ui, runs[0]);
        card(ui, |ui| {
            ui.horizontal_wrapped(|ui| {
                ui.strong("Loss").on_hover_text("Drag to move, Ctrl and scroll to zoom, double-click to see it all.");
                self.view.controls(ui);
            });
            self.view.losses(ui, "loss", &runs, (height - 470.0).max(200.0));
        });
        type Pick = fn(&Curves) -> &Series;
        let small: [(&str, Pick); 3] = [
            ("Tokens a second", |run| &run.tokens_per_second),
            ("Learning rate", |run| &run.lr),
            ("Gradient norm", |run| &run.grad_norm),
        ];
        flow(ui, 3, 190.0, |ui, index| {
            card(ui, |ui| {
                caption(ui, small[index].0);
                self.view.small(ui, small[index].0, &runs.iter().map(|run| small[index].1(run)).collect::<Vec<_>>());
            });
        });
        flow(ui, 2, 280.0, |ui, index| {
            card(ui, |ui| {
                ui.set_min_height(128.0);
                if index == 0 { phases(ui, runs[0]) } else { samples(ui, runs[0]) }
            });
        });
    }
}

fn figures(ui: &mut Ui, run: &Curves) {
    let steps = run.plan.as_ref().map(|plan| format!("{} / {}", run.step, plan.steps));
    let figures = [
        ("Step", steps),
        ("Training loss", run.loss.recent(10).map(|loss| format!("{loss:.3}"))),
        ("Validation loss", run.validation.recent(1).map(|loss| format!("{loss:.3}"))),
        ("Tokens/s", run.tokens_per_second.recent(10).map(|rate| indicatif::HumanCount(rate as u64).to_string())),
        ("GFLOP/s", run.gflops.recent(10).map(|rate| format!("{rate:.1}"))),
        ("Time left", run.seconds_left().map(duration)),
    ];
    flow(ui, figures.len(), 128.0, |ui, index| {
        card(ui, |ui| {
            ui.spacing_mut().item_spacing.y = 0.0;
            caption(ui, figures[index].0);
            ui.add(
                egui::Label::new(RichText::new(figures[index].1.as_deref().unwrap_or("–")).size(19.0).strong())
                    .truncate(),
            );
        });
    });
}

fn phases(ui: &mut Ui, run: &Curves) {
    caption(ui, "Where a step's time goes");
    let Some(phases) = run.phases else { return };
    let total: f64 = phases.iter().sum();
    ui.spacing_mut().item_spacing.y = 0.0;
    for (index, (name, seconds)) in
        ["Forward", "Head and loss", "Backward", "Update"].into_iter().zip(phases).enumerate()
    {
        ui.horizontal(|ui| {
            ui.allocate_ui_with_layout(vec2(92.0, 20.0), *ui.layout(), |ui| {
                ui.set_min_width(92.0);
                ui.label(name);
            });
            let (bar, _) = ui.allocate_exact_size(
                vec2(((ui.available_width() - 70.0) * (seconds / total) as f32).max(2.0), 12.0),
                Sense::hover(),
            );
            ui.painter().rect_filled(bar, 3, colour(index));
            caption(ui, format!("{:.1} ms", seconds * 1e3));
        });
    }
}

fn samples(ui: &mut Ui, run: &Curves) {
    caption(ui, "Samples, newest first");
    egui::ScrollArea::vertical().id_salt("samples").max_height(104.0).auto_shrink([false, true]).show(ui, |ui| {
        for (step, text) in run.samples.iter().rev() {
            ui.horizontal_top(|ui| {
                ui.label(RichText::new(format!("{step:>5}")).monospace().weak());
                ui.add(
                    egui::Label::new(RichText::new(text.split_whitespace().collect::<Vec<_>>().join(" ")).monospace())
                        .wrap(),
                );
            });
        }
    });
}
