//! What a template writes around messages, found by rendering some. It serves programs that have no Jinja.

use super::template::PLACEHOLDER;
use super::{Message, Template};

/// A prompt is `opening`, or the system message within `around_system`; then each user's message, and each reply
/// within `around_reply`; then `asking`.
pub(crate) struct Outline {
    pub opening: String,
    pub around_system: [String; 2],
    pub around_reply: [String; 2],
    pub asking: String,
}

impl Template<'_> {
    /// `None` if the template does more than an outline can say.
    pub fn outline(&self) -> Option<Outline> {
        let [opening, before_reply, after_reply, asking] = self.gaps(["user", "assistant", "user"])?;
        let longer: [_; 6] = self.gaps(["user", "assistant", "user", "assistant", "user"])?;
        let is_regular =
            longer.iter().eq([&opening, &before_reply, &after_reply, &before_reply, &after_reply, &asking])
                && self.gaps::<1, 2>(["user"])?.iter().eq([&opening, &asking]);
        // Where the template takes no system message, one goes before the user's first.
        let around_system = match self.gaps::<4, 5>(["system", "user", "assistant", "user"]) {
            Some([before, after, rest @ ..]) if rest.iter().eq([&before_reply, &after_reply, &asking]) => {
                [before, after]
            }
            Some(_) => return None,
            None => [opening.clone(), "\n\n".to_owned()],
        };
        is_regular.then_some(Outline { opening, around_system, around_reply: [before_reply, after_reply], asking })
    }

    /// The texts before, between and after messages with these roles, in a prompt.
    fn gaps<const MESSAGES: usize, const GAPS: usize>(&self, roles: [&str; MESSAGES]) -> Option<[String; GAPS]> {
        let messages = roles.map(|role| Message::new(role, PLACEHOLDER));
        let text = self.prompt_text(&messages).ok()?;
        text.split(PLACEHOLDER).map(str::to_owned).collect::<Vec<_>>().try_into().ok()
    }
}

impl Outline {
    /// The last message in a prompt's text; or all of that, if it is laid out otherwise.
    pub fn last_message<'t>(&self, prompt: &'t str) -> &'t str {
        let text = prompt.strip_suffix(&self.asking).unwrap_or(prompt);
        let before = [&self.opening, &self.around_system[1], &self.around_reply[1]];
        let starts = before
            .into_iter()
            .filter(|gap| !gap.trim().is_empty())
            .filter_map(|gap| Some(text.rfind(gap)? + gap.len()));
        &text[starts.max().unwrap_or(0)..]
    }
}
