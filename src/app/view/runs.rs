//! The table of runs, from which one is opened, or has its curves laid over another's.

use super::curves::Curves;
use super::plots::View;
use super::question::Errand;
use super::style::{caption, card, heading, pressed, short, table};
use super::{App, IN_BROWSER};
use crate::Event;
use crate::app::protocol::Table;
use crate::app::state::Action;
use crate::app::{Command, Role};
use crate::formats::run_folder::RunFolder;
use eframe::egui::{Button, Response, Ui};
use std::collections::{BTreeMap, BTreeSet};

/// How many folders down runs are looked for, in one that the user names.
const DEPTH: usize = 4;

#[derive(Default)]
pub(super) struct Runs {
    pub table: Table,
    /// Of each run whose events have come, and the names of those that are shown.
    pub curves: BTreeMap<String, Curves>,
    shown: BTreeSet<String>,
}

impl Runs {
    pub fn add(&mut self, name: String, events: Vec<Event>, afresh: bool) {
        if afresh {
            self.curves.remove(&name);
        }
        let curves = self.curves.entry(name).or_insert_with_key(|name| Curves::named(short(name)));
        events.into_iter().for_each(|event| curves.add(event, None));
    }

    pub fn forget(&mut self, name: &str) {
        self.shown.remove(name);
    }

    pub fn overlaid(&self) -> impl Iterator<Item = (&str, &Curves)> {
        self.curves.iter().filter(|(name, _)| self.shown.contains(*name)).map(|(name, curves)| (name.as_str(), curves))
    }
}

/// Every row has the same buttons, so each is known by its run too.
fn of_run(response: Response, label: &str, name: &str) -> Response {
    response.ctx.accesskit_node_builder(response.id, |node| node.set_label(format!("{label} {}", short(name))));
    response
}

impl App {
    /// With those in the working folder, which is where a run is offered to be saved.
    pub(super) fn list_runs(&mut self) {
        self.send(Command::List { folders: vec![".".to_owned()], depth: 1 });
    }

    /// Opens the first of these folders that is a run, and overlays the others. Any that hold runs add them to the table.
    pub(crate) fn open_runs(&mut self, folders: Vec<String>) {
        let mut runs = folders.iter().filter(|folder| RunFolder::at(folder).is_run()).cloned();
        match runs.next() {
            Some(first) if self.state.allows(Action::Open) => self.begin(Errand::Open(first)),
            first => first.into_iter().for_each(|run| self.overlay(run)),
        }
        runs.for_each(|run| self.overlay(run));
        self.send(Command::List { folders, depth: DEPTH });
    }

    fn overlay(&mut self, run: String) {
        self.runs.shown.insert(run.clone());
        self.send(Command::Follow { run });
    }

    pub(super) fn runs_tab(&mut self, ui: &mut Ui) {
        let Table { mut headings, rows } = std::mem::take(&mut self.runs.table);
        let (names, cells): (Vec<_>, Vec<_>) = rows.into_iter().unzip();
        let in_hand = self.state.run.as_ref().map(|run| run.name.clone());
        card(ui, |ui| {
            heading(ui, "Compare runs");
            caption(
                ui,
                match IN_BROWSER {
                    true => {
                        "Those that this browser has stored, with the settings in which they differ, and their losses."
                    }
                    false => {
                        "Those in the working folder, and any that you add, with the settings in which they differ, and their losses."
                    }
                },
            );
            if !IN_BROWSER && pressed(ui.button("Add a folder…")) {
                self.link.pick(Role::Runs, true);
            }
            if names.is_empty() {
                ui.label("There are none yet.");
                return;
            }
            let named = |(name, cells): (&Option<String>, &Vec<String>)| {
                [vec![name.as_deref().map_or("not saved", short).to_owned()], cells.clone()].concat()
            };
            headings.insert(0, "Run".to_owned());
            table(ui, &headings, &Vec::from_iter(names.iter().zip(&cells).map(named)), |ui, index| {
                self.run_buttons_of(ui, names[index].as_deref(), in_hand.as_ref() == Some(&names[index]));
            });
            headings.remove(0);
        });
        self.runs.table = Table { headings, rows: names.into_iter().zip(cells).collect() };

        let own = in_hand.map(|name| (name, self.own_curves()));
        let others =
            self.runs.overlaid().filter(|&(name, _)| own.as_ref().is_none_or(|(own, _)| own.as_deref() != Some(name)));
        let runs = Vec::from_iter(own.iter().map(|&(_, curves)| curves).chain(others.map(|(_, curves)| curves)));
        if !runs.is_empty() {
            card(ui, |ui| View::default().losses(ui, "runs", &runs, 300.0));
        }
    }

    fn run_buttons_of(&mut self, ui: &mut Ui, name: Option<&str>, is_in_hand: bool) {
        match name.filter(|_| !is_in_hand) {
            None => _ = ui.strong("In hand"),
            Some(name) => {
                if pressed(of_run(ui.add_enabled(self.may(Action::Open), Button::new("Open")), "Open", name)) {
                    self.begin(Errand::Open(name.to_owned()));
                }
                let mut is_shown = self.runs.shown.contains(name);
                if of_run(ui.checkbox(&mut is_shown, "Curves"), "Curves of", name).changed() {
                    if is_shown { self.overlay(name.to_owned()) } else { self.runs.forget(name) }
                }
            }
        }
        if let Some(name) = name.filter(|_| IN_BROWSER)
            && pressed(of_run(ui.add_enabled(self.may(Action::Delete), Button::new("Delete")), "Delete", name))
        {
            self.begin(Errand::Delete(name.to_owned()));
        }
    }
}
