//! Reading the files: each through its container and the shapes, with an account of what was found.

use super::chat::Conversation;
use super::choices::MultipleChoice;
use super::containers::{self, Container, Fields, Position, Record};
use super::shapes::{Row, Shapes, Use};
use super::sources::{Kind, Source, Sources};
use super::text::{Lookahead, TextReader};
use crate::error::{IoContext, ensure, error};
use crate::{Error, Progress, Result};
use minijinja::Value;
use minijinja::value::ValueKind;
use std::cell::Cell;
use std::collections::BTreeSet;
use std::path::Path;

/// How many unused fields and skipped rows are remembered, to be named.
const NAMED: usize = 8;
/// The names under which a JSON file's one object may list its records.
pub(super) const WRAPPERS: [&str; 5] = ["data", "rows", "records", "examples", "items"];

/// How some files were read.
#[derive(Clone, Default)]
pub(crate) struct Reading {
    pub containers: BTreeSet<&'static str>,
    pub shapes: BTreeSet<&'static str>,
    /// Records, and files of running text or of tokens. The skipped ones count.
    pub rows: u64,
    pub skipped: u64,
    /// What is wrong with the first of those.
    pub problems: Vec<String>,
    /// Fields that the shapes took nothing from.
    pub unused_fields: BTreeSet<String>,
    /// The flags that would make examples of records that are read as text.
    pub flags_for_pair: Option<String>,
    /// Whether some record could have been read as a pair of replies, and was not.
    pub has_passed_over_pairs: bool,
    /// Those of `--prompt-field` that some record has.
    pub prompt_fields: BTreeSet<String>,
}

impl Reading {
    pub(super) fn add_file(&mut self, container: &'static str, shape: &'static str) {
        self.rows += 1;
        self.containers.insert(container);
        self.shapes.insert(shape);
    }
}

/// What the files hold, a piece at a time.
pub(super) enum Piece<'a, 's> {
    /// With whether it starts a document.
    Text(&'a str, bool),
    Conversation(Conversation, Place<'s>),
    /// Only where those are what the files are read for.
    MultipleChoice(MultipleChoice, Place<'s>),
}

/// Where a record is.
#[derive(Clone, Copy)]
pub(super) struct Place<'a>(pub &'a str, pub Position);

impl std::fmt::Display for Place<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}{}", self.0, self.1)
    }
}

pub(super) type Visit<'a, 's> = &'a mut dyn FnMut(Piece<'_, 's>) -> Result<()>;

impl Sources {
    /// Hands over what `sources` hold, which are some of ours, while showing progress as `task`.
    pub(super) fn read<'s>(&self, sources: &'s [Source], task: &str, visit: Visit<'_, 's>) -> Result<()> {
        self.read_as(&Use::Learning, sources, task, visit)
    }

    pub(super) fn read_as<'s>(
        &self,
        purpose: &Use,
        sources: &'s [Source],
        task: &str,
        visit: Visit<'_, 's>,
    ) -> Result<()> {
        let (total, consumed) = (sources.iter().map(|source| source.bytes).sum(), Cell::new(0));
        let notices = if self.read_before.get() { Progress::silent() } else { self.options.progress.clone() };
        let mut shown = None;
        let mut visit = |piece: Piece<'_, 's>| {
            // In a page each update is a message, so they come by the thousandth and not by the row.
            let done = consumed.get().min(total - 1);
            if shown.replace(done / (total / 1000 + 1)) != Some(done / (total / 1000 + 1)) {
                self.options.progress.task(task, done, total, true);
                self.options.progress.may_go_on()?;
            }
            visit(piece)
        };
        let mut filled = sources.iter().filter(|source| source.bytes > 0);
        let result = filled.try_for_each(|source| self.read_source((source, purpose), &consumed, &notices, &mut visit));
        self.options.progress.task(task, total, total, true);
        result
    }

    /// Whether the first thing in the files is a conversation. Any damage is reported when they are read in earnest.
    pub(super) fn holds_conversations(&self) -> bool {
        let (mut first, silent) = (None, Progress::silent());
        for source in self.list.iter().filter(|source| source.kind != Kind::Tokens) {
            let _ = self.read_source((source, &Use::Learning), &Cell::new(0), &silent, &mut |piece| {
                first = Some(matches!(piece, Piece::Conversation(..)));
                Err(error!(Interrupted, "one piece is enough"))
            });
            if first.is_some() {
                break;
            }
        }
        first.unwrap_or(false)
    }

    /// Whether the first record has the usual fields of a multiple-choice question, whatever they hold.
    pub fn holds_multiple_choice(&self) -> bool {
        let (purpose, silent) = (Use::Choices(Vec::new()), Progress::silent());
        if let Some(source) = self.list.iter().find(|source| source.kind != Kind::Tokens && source.bytes > 0) {
            let enough = &mut |_: Piece| Err(error!(Interrupted, "one piece is enough"));
            let _ = self.read_source((source, &purpose), &Cell::new(0), &silent, enough);
        }
        self.reading.take().shapes.contains(super::shapes::MULTIPLE_CHOICE)
    }

    /// Counts a row that cannot be used, or fails with it.
    pub(super) fn bad_row(&self, place: Place, problem: Error) -> Result<()> {
        let (reading, problem) = (&mut *self.reading.borrow_mut(), problem.within(place));
        // Where the very first row is of no shape, the fault is more likely the whole file's.
        let remedy =
            match (reading.rows > 1 || !reading.shapes.is_empty(), problem.to_string().contains("--data-format")) {
                (true, _) => "; --skip-bad-rows goes on without such rows",
                (false, true) => "",
                (false, false) => {
                    "; --skip-bad-rows goes on without it, and --data-format text reads the file as running text"
                }
            };
        ensure!(self.options.skip_bad_rows, Input, "{problem}{remedy}");
        reading.skipped += 1;
        reading.problems.extend((reading.problems.len() < NAMED).then(|| problem.to_string()));
        Ok(())
    }

    pub(super) fn text_reader<'a>(
        &self,
        source: &'a Source,
        consumed: &'a Cell<u64>,
        notices: &'a Progress,
    ) -> Result<TextReader<'a, impl std::io::Read + 'a>> {
        let input = source.storage.open(consumed).or_cannot("read", Path::new(&source.name))?;
        Ok(TextReader::new(input, &source.name, self.encoding, notices))
    }

    fn read_source<'s>(
        &self,
        (source, purpose): (&'s Source, &Use),
        consumed: &Cell<u64>,
        notices: &Progress,
        visit: Visit<'_, 's>,
    ) -> Result<()> {
        let (name, shapes) = (source.name.as_str(), Shapes::new(&self.options, purpose));
        match source.kind {
            Kind::Tokens => Err(error!(Input, "{name} holds tokens, where text is needed")),
            #[cfg(not(feature = "parquet"))]
            Kind::Parquet => Err(error!(Usage, "{name} is Parquet, which this build cannot read (feature `parquet`)")),
            #[cfg(feature = "parquet")]
            Kind::Parquet => {
                let before = consumed.get();
                containers::parquet::read(source, &shapes, &mut |record, share| {
                    consumed.set(before + (share.min(1.0) * source.bytes as f64) as u64);
                    self.read_record(name, record, &shapes, visit)
                })
            }
            Kind::Text if self.options.settled.is_version_1 => {
                super::version_1::read_file(self.text_reader(source, consumed, notices)?, name, &self.options, visit)
            }
            Kind::Text => {
                let mut text = Lookahead::new(self.text_reader(source, consumed, notices)?)?;
                let mut is_empty = true;
                let are_records = containers::read_text(&mut text, self.options.format, &shapes, &mut |record| {
                    is_empty = false;
                    self.read_record(name, record, &shapes, visit)
                })?;
                if are_records && is_empty {
                    notices.notice(&format!("{name} has no rows."));
                }
                if are_records || text.rest().is_empty() {
                    return Ok(());
                }
                if *purpose == Use::Prompts {
                    return self.read_lines_as_prompts(name, text, &shapes, visit);
                }
                self.reading.borrow_mut().add_file("plain text", "text");
                visit(Piece::Text(text.rest(), true)).map_err(|error| error.within(name))?;
                text.advance(text.rest().len());
                while text.read_more()? {
                    visit(Piece::Text(text.rest(), false))?;
                    text.advance(text.rest().len());
                }
                Ok(())
            }
        }
    }

    /// Each line that is not blank is a record with only a `text`.
    fn read_lines_as_prompts<'s>(
        &self,
        file: &'s str,
        mut text: Lookahead<impl std::io::Read>,
        shapes: &Shapes,
        visit: Visit<'_, 's>,
    ) -> Result<()> {
        loop {
            text.skip_while(|c| c == '\n')?;
            while !text.rest().contains('\n') && text.read_more()? {}
            let Some(line) = text.rest().split('\n').next().filter(|line| !line.is_empty()) else { return Ok(()) };
            if !line.trim().is_empty() {
                let (fields, position) =
                    (Ok(Fields(vec![("text".into(), line.into())])), Position { line: Some(text.line()), row: None });
                self.read_record(file, Record { container: Container::JsonLines, position, fields }, shapes, visit)?;
            }
            text.advance(line.len());
        }
    }

    fn read_record<'s>(&self, file: &'s str, record: Record, shapes: &Shapes, visit: Visit<'_, 's>) -> Result<()> {
        let Record { container, position, fields } = record;
        if let Some(inner) = fields.as_ref().ok().and_then(|fields| wrapped_records(fields, container, shapes)) {
            return (1..).zip(inner.try_iter().into_iter().flatten()).try_for_each(|(row, item)| {
                let fields = Fields::of(&item).ok_or_else(|| error!(Input, "this is JSON, but not an object"));
                let position = Position { row: Some(row), ..position };
                self.read_record(file, Record { container: Container::JsonArray, position, fields }, shapes, visit)
            });
        }
        let place = Place(file, position);
        match self.shape(fields, container, shapes) {
            Ok(Row::Document(text)) => visit(Piece::Text(&text, true)).map_err(|error| error.within(place)),
            Ok(Row::Conversation(conversation)) => visit(Piece::Conversation(conversation, place)),
            Ok(Row::MultipleChoice(question)) => visit(Piece::MultipleChoice(question, place)),
            Err(problem) => self.bad_row(place, problem),
        }
    }

    fn shape(&self, fields: Result<Fields>, container: Container, shapes: &Shapes) -> Result<Row> {
        let reading = &mut *self.reading.borrow_mut();
        reading.rows += 1;
        reading.containers.insert(container.name());
        let fields = fields?;
        let shape = shapes.of(&fields, container)?;
        if reading.shapes.insert(shape.name) && shape.is_text() {
            reading.flags_for_pair = shapes.flags_for_pair(&fields);
        }
        reading.has_passed_over_pairs |= shapes.passes_over_pair(shape, &fields);
        for name in fields.names().filter(|name| !name.is_empty() && shape.passes_over(&fields, name)) {
            if reading.unused_fields.len() < NAMED && !reading.unused_fields.contains(name) {
                reading.unused_fields.insert(name.to_owned());
            }
        }
        for asked in self.options.prompt_fields.iter().filter(|asked| fields.has(asked)) {
            if !reading.prompt_fields.contains(asked) {
                reading.prompt_fields.insert(asked.clone());
            }
        }
        shapes.read(shape, &fields, container)
    }
}

/// The records within one object: a list such as `{"data": [...]}` if its first is of a known shape, or the rows of
/// `{"prompt": {"0": ...}, ...}`, as pandas writes a table unless told otherwise.
pub(super) fn wrapped_records(fields: &Fields, container: Container, shapes: &Shapes) -> Option<Value> {
    let (_, first_field) =
        fields.0.first().filter(|_| matches!(container, Container::JsonLines | Container::IndentedJson))?;
    let is_numbered = |column: Fields| column.names().all(|row| row.parse::<u64>().is_ok()) && !column.0.is_empty();
    if let Some(rows) = Fields::of(first_field).is_some_and(is_numbered).then(|| fields.transposed()).flatten() {
        return Some(rows);
    }
    let list = WRAPPERS.iter().find_map(|name| fields.get(name)).filter(|list| list.kind() == ValueKind::Seq)?;
    let first = Fields::of(&list.get_item_by_index(0).ok()?)?;
    let is_known = |fields| shapes.of(fields, container).is_ok();
    (!is_known(fields) && is_known(&first)).then(|| list.clone())
}
