//! Step 5: a conversation with the model, or text for it to continue.

use super::App;
use super::form::fields;
use super::style::{caption, card, choose, colour, heading, pressed};
use crate::GenerateOptions;
use crate::app::controls::Group;
use crate::app::protocol::Subject;
use crate::app::state::Action;
use crate::app::{Command, Setup};
use eframe::egui::{self, Align, Key, KeyboardShortcut, Layout, Modifiers, RichText, Ui};

#[derive(Default)]
pub(super) struct Talking {
    options: Setup,
    /// Each message with its reply, which may still be coming.
    turns: Vec<[String; 2]>,
    draft: String,
    /// As the user has chosen, instead of what suits the model.
    as_chat: Option<bool>,
    /// Whether the end must be brought into view.
    has_grown: bool,
}

impl Talking {
    pub fn add(&mut self, piece: &str) {
        self.turns.last_mut().into_iter().for_each(|[_, reply]| *reply += piece);
        self.has_grown = true;
    }

    pub fn start_afresh(&mut self) {
        (self.turns, self.as_chat) = (Vec::new(), None);
    }

    /// A message that got no reply, but an error, goes back to be changed.
    pub fn take_back(&mut self) {
        if let Some([message, _]) = self.turns.pop_if(|[_, reply]| reply.is_empty() && self.draft.is_empty()) {
            self.draft = message;
        }
    }
}

impl App {
    fn is_chat(&self, subject: Subject) -> bool {
        let own = self.state.run.as_ref().filter(|_| subject != Subject::Chosen).map(|run| &run.traits);
        let traits = own.or(self.preview.as_ref().map(|preview| &preview.traits));
        self.talking.as_chat.unwrap_or(traits.is_some_and(|traits| traits.has_template))
    }

    pub(super) fn talk_step(&mut self, ui: &mut Ui) {
        let (subject, mut as_chat) = card(ui, |ui| {
            heading(ui, "Try it yourself");
            let subject = self.choose_subject(ui, true);
            (subject, self.is_chat(subject))
        });
        for [message, reply] in &self.talking.turns {
            let reply = crate::progress::printable(reply);
            if as_chat { exchange(ui, message, &reply) } else { continuation(ui, message, &reply) }
        }
        card(ui, |ui| {
            let label = caption(ui, if as_chat { "Message" } else { "Start of a text" });
            let field = egui::TextEdit::multiline(&mut self.talking.draft)
                .id(egui::Id::unique("draft"))
                .desired_rows(2)
                .desired_width(f32::INFINITY)
                .margin(8);
            let field = field
                .return_key(KeyboardShortcut::new(Modifiers::SHIFT, Key::Enter))
                .hint_text("Enter sends; Shift and Enter begin a new line");
            let has_focus = ui.add(field).labelled_by(label).has_focus();
            let is_entered = has_focus
                && ui.input(|input| input.key_pressed(Key::Enter) && !input.modifiers.shift)
                && self.may(Action::Say);
            ui.horizontal_wrapped(|ui| {
                let is_sent = self.job_button(ui, Action::Say, ["Send", "Stop reply"]) || is_entered;
                if is_sent && !(as_chat && self.talking.draft.trim().is_empty()) {
                    self.say(subject, as_chat);
                }
                let is_free = self.state.job != Some(Action::Say) && !self.is_waiting();
                if pressed(ui.add_enabled(is_free && !self.talking.turns.is_empty(), egui::Button::new("Start afresh")))
                {
                    self.talking.turns.clear();
                }
            });
            let before = as_chat;
            ui.add_enabled_ui(self.state.job != Some(Action::Say), |ui| {
                choose(ui, &mut as_chat, &[(true, "Chat"), (false, "Continue text")])
            });
            if as_chat != before {
                (self.talking.as_chat, self.talking.turns) = (Some(as_chat), Vec::new());
            }
        });
        if std::mem::take(&mut self.talking.has_grown) {
            ui.scroll_to_cursor(None);
        }
    }

    fn say(&mut self, subject: Subject, as_chat: bool) {
        let Talking { turns, draft, options, has_grown, .. } = &mut self.talking;
        turns.push([std::mem::take(draft), String::new()]);
        *has_grown = true;
        let (mut turns, options) = (turns.concat(), options.clone());
        turns.pop();
        self.send(Command::Say { subject, setup: self.setup.clone(), options, turns, as_chat });
    }

    pub(super) fn talk_side(&mut self, ui: &mut Ui) {
        let (GenerateOptions { temperature, max_tokens, top_k, top_p, seed, .. }, mut usual) =
            (GenerateOptions::default(), Setup::default());
        let values = [
            ("temperature", temperature),
            ("max-tokens", max_tokens as f64),
            ("top-k", top_k as f64),
            ("top-p", top_p),
            ("seed", seed as f64),
        ];
        values.into_iter().for_each(|(flag, value)| usual.set(flag, value.to_string()));
        usual.set("system", self.setup.get("system"));
        card(ui, |ui| fields(ui, Group::Talking, &mut self.talking.options, &usual));
    }
}

fn exchange(ui: &mut Ui, message: &str, reply: &str) {
    let sides = [
        (message, colour(0).gamma_multiply(0.25), Align::Max),
        (reply.trim(), ui.visuals().faint_bg_color, Align::Min),
    ];
    for (text, fill, side) in sides {
        let text = RichText::new(if text.is_empty() { "…" } else { text }).size(15.0);
        // Laid out first, so that the user's own lines start at the left of a bubble on the right.
        let galley = egui::WidgetText::from(text).into_galley(
            ui,
            Some(egui::TextWrapMode::Wrap),
            0.85 * ui.available_width() - 20.0,
            egui::TextStyle::Body,
        );
        ui.with_layout(Layout::top_down(side), |ui| {
            egui::Frame::new().fill(fill).corner_radius(10).inner_margin(10).show(ui, |ui| ui.label(galley))
        });
    }
}

fn continuation(ui: &mut Ui, start: &str, rest: &str) {
    let mut job = egui::text::LayoutJob::default();
    for (part, colour) in [(start, ui.visuals().weak_text_color()), (rest, ui.visuals().text_color())] {
        RichText::new(part).size(15.0).color(colour).append_to(&mut job, ui.style(), Default::default(), Align::Min);
    }
    card(ui, |ui| ui.label(job));
}
