//! Many prompts, several at a time. A text that ends makes room for the next, and a prompt takes whatever start it
//! shares with another from that one's cache.

use super::GenerateOptions;
use super::continuation::{Continuation, Reply, advance, rows_needed};
use super::decoder::{Decoder, Place, Room, ring_rows};
use crate::data::Prompt;
use crate::{Model, Progress, Result};
use std::collections::BTreeMap;
use std::ops::Range;

/// Sequences that are decoded at once, unless another number is asked for; and the most that may be.
pub(crate) const USUAL_SEQUENCES: usize = 32;
pub(crate) const MAX_SEQUENCES: usize = 256;
/// Prompts that are sorted together, so that those with a common start are neighbours.
const GROUP: usize = 256;
/// Fewer shared tokens than this do not repay waiting a pass for them.
const WORTH_WAITING: usize = 8;
/// The most memory for several sequences. One alone may take more.
const MEMORY_BUDGET: u64 = 2 << 30;

/// The texts that have rows in the cache, in the order in which they came.
#[derive(Default)]
struct Resident {
    texts: Vec<Continuation>,
    /// Each one's place among the prompts, until its reply has been taken.
    indices: Vec<Option<usize>>,
}

impl Model {
    /// Continues each prompt exactly as it would be alone, and hands `take` the replies in the prompts' order.
    pub(crate) async fn generate_many(
        &self,
        prompts: &[&Prompt],
        (options, sequences): (&GenerateOptions, usize),
        progress: &Progress,
        mut take: impl FnMut(Reply) -> Result<()>,
    ) -> Result<()> {
        options.check()?;
        let needs: Vec<_> = prompts.iter().map(|prompt| rows_needed(self, prompt.tokens.len(), options)).collect();
        let mut decoder = Decoder::allocate(self, self.room_for(&needs, sequences))?;
        let (context, all) = (self.config().context, prompts.len());
        let too_long = prompts.iter().filter(|prompt| prompt.tokens.len() > context).count();
        if too_long > 0 {
            progress.notice(&format!(
                "{too_long} of {all} prompts are longer than the model's context; it sees their ends."
            ));
        }
        let mut order: Vec<_> = (0..prompts.len()).collect();
        order.chunks_mut(GROUP).for_each(|group| group.sort_by_key(|&index| &prompts[index].tokens));

        let (mut waiting, mut resident) = (order.into_iter().peekable(), Resident::default());
        let (mut ended, mut taken) = (BTreeMap::new(), 0);
        while taken < prompts.len() {
            progress.task("Answering", (taken + ended.len()) as u64, prompts.len() as u64, false);
            progress.give_way().await?;
            let needs_of = |&index: &usize| [needs[index], ring_rows(&self.architecture, needs[index])];
            while let Some(place) = waiting.peek().and_then(|index| resident.make_room(needs_of(index), decoder.room)) {
                let index = waiting.next().expect("it was seen");
                let mut text = Continuation::new(self, prompts[index].clone(), place, options)?;
                text.waits = true;
                resident.texts.push(text);
                resident.indices.push(Some(index));
            }
            resident.share_prefixes(self, &mut decoder)?;
            advance(self, &mut decoder, &mut resident.texts, options).await?;
            resident.share_prefixes(self, &mut decoder)?;
            resident.take_ended(&mut ended);
            while let Some(reply) = ended.remove(&taken) {
                take(reply)?;
                taken += 1;
            }
        }
        progress.task("Answering", taken as u64, taken as u64, false);
        Ok(())
    }

    /// For `sequences` of the longest, and one that has ended, as far as memory allows.
    fn room_for(&self, needs: &[usize], sequences: usize) -> Room {
        let mut needs = needs.to_vec();
        needs.sort_unstable_by(|a, b| b.cmp(a));
        let (positions, cache_rows) = (needs.first().map_or(1, |&most| most), needs.iter().take(sequences + 1).sum());
        let ring_of = |&need: &usize| ring_rows(&self.architecture, need);
        let ring_rows = needs.iter().take(sequences + 1).map(ring_of).sum();
        let mut room = Room { sequences: sequences.min(needs.len()).max(1), positions, cache_rows, ring_rows };
        let budget = self.device.free_memory().map_or(MEMORY_BUDGET, |free| MEMORY_BUDGET.min(free / 2));
        while room.cache_rows > positions && !room.bytes(self).is_ok_and(|bytes| bytes <= budget) {
            room.cache_rows = positions.max(room.cache_rows * 3 / 4);
            room.ring_rows = ring_of(&positions).max(room.ring_rows * 3 / 4);
        }
        room
    }
}

/// So many `needed` of `all` rows, in the first gap between those `taken`. In the last gap they are the very last, so a
/// text that has ended always leaves room for the next.
fn first_gap(mut taken: Vec<Range<usize>>, needed: usize, all: usize) -> Option<Range<usize>> {
    taken.push(all..all);
    taken.sort_unstable_by_key(|rows| rows.start);
    let starts = [0].into_iter().chain(taken.iter().map(|rows| rows.end));
    let (start, next) = starts.zip(&taken).find(|(start, next)| start + needed <= next.start)?;
    Some(if next.start == all { all - needed..all } else { start..start + needed })
}

impl Resident {
    /// Rows for one more text, if it may start now.
    fn make_room(&mut self, [rows, ring]: [usize; 2], room: Room) -> Option<Place> {
        let under_way = self.indices.iter().flatten().count();
        if under_way == room.sequences {
            return None;
        }
        let places = || self.texts.iter().map(|text| text.place.clone());
        let rows_found = first_gap(places().map(|place| place.rows).collect(), rows, room.cache_rows);
        match rows_found.zip(first_gap(places().map(|place| place.ring).collect(), ring, room.ring_rows)) {
            Some((rows, ring)) => Some(Place { rows, ring }),
            None if under_way > 0 => None,
            None => {
                *self = Self::default();
                Some(Place { rows: 0..rows, ring: 0..ring })
            }
        }
    }

    /// Starts each waiting text from the longest prefix in the cache, unless an earlier text is about to put a longer
    /// one there.
    fn share_prefixes(&mut self, model: &Model, decoder: &mut Decoder) -> Result<()> {
        for index in 0..self.texts.len() {
            let text = &self.texts[index];
            if !text.waits || text.finish_reason.is_some() {
                continue;
            }
            let offers =
                self.texts.iter().map(|other| (text.reusable(other.cached_as_prompt(), other.most_cached), other));
            let (count, giver) = offers.max_by_key(|&(count, _)| count).expect("the text itself is among them");
            let is_awaited = |earlier: &Continuation| {
                earlier.finish_reason.is_none()
                    && earlier.generated().is_empty()
                    && text.reusable(earlier.prompt(), earlier.prompt().len()) >= count + WORTH_WAITING
            };
            if self.texts[..index].iter().any(is_awaited) {
                continue;
            }
            if count > 0 {
                decoder.copy_cached(model, [&text.place, &giver.place], count)?;
            }
            let most_cached = giver.most_cached;
            self.texts[index].reuse(count, most_cached);
            self.texts[index].waits = false;
        }
        Ok(())
    }

    /// Moves replies to `ended`, and frees their rows. The newest text keeps them, since the next prompt is likest to its.
    fn take_ended(&mut self, ended: &mut BTreeMap<usize, Reply>) {
        for at in (0..self.texts.len()).rev() {
            if self.texts[at].finish_reason.is_none() {
                continue;
            }
            ended.extend(self.indices[at].take().and_then(|index| Some((index, self.texts[at].reply()?))));
            if at + 1 < self.texts.len() {
                self.texts.remove(at);
                self.indices.remove(at);
            }
        }
    }
}
