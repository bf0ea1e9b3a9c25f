//! Step 3: a run's figures, curves and samples.

use super::curves::{Curves, Series};
use super::form::fields;
use super::plots::{LOSS, View};
use super::style::{caption, card, colour, duration, figure, flow, heading, is_touched, short, warning};
use super::{App, Tab};
use crate::Event;
use crate::app::controls::Group;
use crate::app::state::{Action, Phase, RunState};
use crate::app::{Command, Setup};
use eframe::egui::{self, RichText, Sense, Ui, vec2};

#[derive(Default)]
pub(super) struct Training {
    view: View,
    /// How far a run that has ended goes on.
    pub resuming: Setup,
}

impl App {
    /// Of the run in hand.
    pub(super) fn own_curves(&self) -> &Curves {
        let folder = self.state.run.as_ref().filter(|run| !run.is_live).and_then(|run| run.name.as_ref());
        folder.and_then(|name| self.runs.curves.get(name)).unwrap_or(&self.curves)
    }

    pub(super) fn train_step(&mut self, ui: &mut Ui, height: f32) {
        let top = ui.cursor().top();
        if let Some(run) = self.state.run.clone().filter(|run| matches!(run.phase, Phase::Ended | Phase::Failed)) {
            card(ui, |ui| self.ending(ui, &run));
        }
        let (own, mut view) = (self.own_curves(), self.training.view);
        let name = self.state.run.as_ref().and_then(|run| run.name.as_deref());
        let others = self.runs.overlaid().filter(|&(other, _)| Some(other) != name).map(|(_, curves)| curves);
        let runs: Vec<_> = Some(own).filter(|_| self.state.run.is_some()).into_iter().chain(others).collect();
        figures(ui, own);
        let room = height - (ui.cursor().top() - top);
        card(ui, |ui| {
            ui.horizontal_wrapped(|ui| {
                ui.strong("Loss").on_hover_text("Drag to move, Ctrl and scroll to zoom, double-click to see it all.");
                view.controls(ui);
                if let Some((name, share)) =
                    self.task.as_ref().filter(|_| self.state.job.is_none() && self.state.is_locked())
                {
                    caption(ui, format!("{name}: {:.0}%", 100.0 * share));
                }
            });
            view.losses(ui, LOSS, &runs, (room - 400.0).clamp(200.0, 0.8 * ui.available_width().max(250.0)));
        });
        type Pick = fn(&Curves) -> &Series;
        let small: [(&str, Pick); 3] = match own.margin.recent(1) {
            Some(_) => [
                ("Tokens a second", |run| &run.tokens_per_second),
                ("Margin", |run| &run.margin),
                ("Share ranked rightly", |run| &run.ranked_rightly),
            ],
            None => [
                ("Tokens a second", |run| &run.tokens_per_second),
                ("Learning rate, by step", |run| &run.lr),
                ("Gradient norm", |run| &run.grad_norm),
            ],
        };
        flow(ui, 3, 190.0, |ui, index| {
            card(ui, |ui| {
                caption(ui, small[index].0);
                view.small(ui, small[index].0, &runs.iter().map(|run| small[index].1(run)).collect::<Vec<_>>());
            });
        });
        flow(ui, 2, 280.0, |ui, index| {
            card(ui, |ui| {
                ui.set_min_height(128.0);
                if index == 0 { phases(ui, own) } else { samples(ui, own) }
            });
        });
        self.training.view = view;
    }

    /// How it went, and what can follow.
    fn ending(&mut self, ui: &mut Ui, run: &RunState) {
        let (curves, name) = (self.own_curves(), run.name.as_deref().map_or("The run", short));
        let steps = curves.plan.as_ref().map_or(run.steps, |plan| plan.steps);
        let (step, done) = (curves.step, curves.done.clone());
        heading(
            ui,
            &match run.phase {
                Phase::Failed => format!("{name} failed after step {step}"),
                _ if step >= steps => format!("{name} has finished"),
                _ => format!("{name} has made {step} of {steps} steps"),
            },
        );
        if let Some(Event::Done {
            loss_before: Some(before),
            best_loss: Some(best),
            best_step: Some(at),
            last_loss: Some(last),
            overfitted,
            ..
        }) = done
        {
            ui.label(format!(
                "Loss on held-out data: {before:.4} before, {best:.4} at best (step {at}), {last:.4} last."
            ));
            if overfitted {
                warning(
                    ui,
                    "That has risen, so the model overfitted. Try fewer steps, a lower “Learning rate”, or more data.",
                );
            }
        }
        ui.horizontal_wrapped(|ui| {
            self.next_step(ui, "Next: judge it", Tab::Judge);
            if run.phase == Phase::Ended {
                if self.button(ui, Action::Resume, egui::Button::new("Resume")) {
                    self.send(Command::Resume { options: self.training.resuming.clone() });
                }
                let mut usual = Setup::default();
                usual.set("until", run.usual_end().to_string());
                ui.allocate_ui(vec2(172.0, 24.0), |ui| {
                    fields(ui, Group::Resuming, &mut self.training.resuming, &usual)
                });
            }
        });
        if run.phase == Phase::Ended {
            caption(ui, "Resume goes on with the run's own settings. Start begins another, with those that are shown.");
        }
    }

    pub(super) fn train_side(&mut self, ui: &mut Ui) {
        self.lock_note(ui);
        self.editable(ui, |app, ui| {
            let data = crate::progress::listed(app.setup.list("data").into_iter().map(short));
            ui.strong(format!("{} on {data}", short(app.setup.get("model"))));
            app.run_fields(ui, Group::Training);
        });
        self.plan_card(ui);
        self.more_fields(ui, "More settings", Group::MoreTraining);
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
        card(ui, |ui| figure(ui, figures[index].0, figures[index].1.as_deref().unwrap_or("–")));
    });
}

fn phases(ui: &mut Ui, run: &Curves) {
    caption(ui, "Where a step's time goes");
    let Some(phases) = run.phases else {
        caption(ui, "It shows while a run trains here.");
        return;
    };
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
    let one_line = |text: &str| text.split_whitespace().collect::<Vec<_>>().join(" ");
    let list = |ui: &mut Ui, count| {
        for (step, prompt, text) in run.samples.iter().rev().take(count) {
            ui.horizontal_top(|ui| {
                ui.label(RichText::new(format!("{step:>5}")).monospace().weak());
                ui.vertical(|ui| {
                    ui.spacing_mut().item_spacing.y = 0.0;
                    prompt.iter().for_each(|prompt| {
                        _ = ui.add(egui::Label::new(RichText::new(one_line(prompt)).monospace().weak()).truncate())
                    });
                    ui.label(RichText::new(one_line(text)).monospace());
                });
            });
        }
    };
    // A list that scrolls would keep a swipe from the page.
    if is_touched(ui) {
        return list(ui, 3);
    }
    egui::ScrollArea::vertical()
        .id_salt("samples")
        .max_height(104.0)
        .auto_shrink([false, true])
        .show(ui, |ui| list(ui, usize::MAX));
}
