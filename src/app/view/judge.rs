//! Step 4: the base and the tuned model side by side.

use super::App;
use super::form::fields;
use super::style::{caption, card, choose, colour, figure, flow, heading, pressed, short};
use crate::GenerateOptions;
use crate::app::controls::Group;
use crate::app::protocol::{Example, Judgement, Score};
use crate::app::state::Action;
use crate::app::{Command, Role, Setup};
use eframe::egui::{RichText, Ui};

/// Examples that are shown at first, and added by each click.
const PAGE: usize = 20;
/// In the order of a judgement's pairs.
const SIDES: [&str; 2] = ["Tuned model", "Base model"];

#[derive(Default)]
pub(super) struct Judging {
    pub options: Setup,
    pub judgement: Option<Judgement>,
    filter: Filter,
    shown: usize,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Filter {
    #[default]
    All,
    Better,
    Worse,
    Wrong,
}

impl Filter {
    fn takes(self, example: &Example) -> bool {
        let [tuned, base] = [0, 1].map(|side| example.answers.get(side).and_then(|&(_, is_right)| is_right));
        match self {
            Self::All => true,
            Self::Better => (tuned, base) == (Some(true), Some(false)),
            Self::Worse => (tuned, base) == (Some(false), Some(true)),
            Self::Wrong => tuned == Some(false),
        }
    }
}

impl Judging {
    pub fn show(&mut self, judgement: Judgement) {
        (self.judgement, self.filter, self.shown) = (Some(judgement), Filter::All, PAGE);
    }
}

impl App {
    pub(super) fn judge_step(&mut self, ui: &mut Ui) {
        card(ui, |ui| {
            heading(ui, "Did it get better?");
            let material = self
                .judging
                .options
                .list("test-data")
                .first()
                .map_or("the data that the run held out", |name| short(name));
            caption(
                ui,
                match self.state.run {
                    Some(_) => format!("The tuned model and its base are both scored on {material}."),
                    None => "Train a model first, or open one under Runs.".to_owned(),
                },
            );
            let subject = self.choose_subject(ui, false);
            if self.job_button(ui, Action::Judge, ["Judge both", "Stop judging"]) {
                self.judging.judgement = None;
                self.send(Command::Judge { subject, options: self.judging.options.clone() });
            }
        });
        let Judging { judgement: Some(Judgement { step, scores, examples }), filter, shown, .. } = &mut self.judging
        else {
            return;
        };
        card(ui, |ui| {
            ui.spacing_mut().item_spacing.x = 20.0;
            flow(ui, scores.len(), 380.0, |ui, index| _ = ui.vertical(|ui| score(ui, &scores[index])));
        });
        ui.horizontal_wrapped(|ui| {
            if examples.first().is_some_and(|first| first.answers[0].1.is_some()) {
                choose(
                    ui,
                    filter,
                    &[
                        (Filter::All, "All"),
                        (Filter::Better, "Better"),
                        (Filter::Worse, "Worse"),
                        (Filter::Wrong, "Wrong"),
                    ],
                );
            }
            caption(ui, format!("The likeliest answers, at step {step}"));
        });
        let mut taken = examples.iter().filter(|example| filter.takes(example));
        taken.by_ref().take(*shown).for_each(|one| card(ui, |ui| example(ui, one)));
        if taken.next().is_some() && ui.button("Show more").clicked() {
            *shown += PAGE;
        }
    }

    pub(super) fn judge_side(&mut self, ui: &mut Ui) {
        let mut usual = Setup::default();
        usual.set("limit", "all");
        usual.set("max-tokens", GenerateOptions::default().max_tokens.to_string());
        let is_enabled = self.may(Action::Test);
        let contents = |ui: &mut Ui| {
            fields(ui, Group::Judging, &mut self.judging.options, &usual);
            caption(ui, "With a regular expression as the pattern, only its last match in each answer counts.");
            ui.horizontal_wrapped(|ui| match self.judging.options.get("test-data") {
                "" => _ = pressed(ui.button("Test file…")).then(|| self.link.pick(Role::Test, false)),
                _ => _ = pressed(ui.button("Use held-out data")).then(|| self.judging.options.clear(&["test-data"])),
            });
        };
        card(ui, |ui| ui.add_enabled_ui(is_enabled, contents));
    }
}

/// The base is on the left, as it came first.
fn side_by_side(ui: &mut Ui, count: usize, mut side: impl FnMut(&mut Ui, usize)) {
    ui.columns(count, |columns| {
        columns.iter_mut().rev().enumerate().for_each(|(index, ui)| _ = ui.vertical(|ui| side(ui, index)))
    });
}

fn score(ui: &mut Ui, Score { name, figures, verdict }: &Score) {
    ui.strong(name);
    side_by_side(ui, figures.len(), |ui, side| {
        figure(ui, SIDES[side], &figures[side][0]);
        caption(ui, &figures[side][1]);
    });
    verdict.iter().for_each(|verdict| _ = ui.label(verdict));
}

fn example(ui: &mut Ui, Example { prompt, reference, answers }: &Example) {
    ui.spacing_mut().item_spacing.y = 2.0;
    ui.label(prompt);
    ui.add_space(4.0);
    caption(ui, "In the data");
    ui.label(RichText::new(reference).monospace());
    ui.add_space(4.0);
    side_by_side(ui, answers.len(), |ui, side| {
        let (text, is_right) = &answers[side];
        match is_right {
            Some(true) => _ = ui.label(RichText::new(format!("{}: right", SIDES[side])).size(12.0).color(colour(2))),
            Some(false) => _ = caption(ui, format!("{}: no exact match", SIDES[side])),
            None => _ = caption(ui, SIDES[side]),
        }
        ui.label(RichText::new(text).monospace());
    });
}
