//! Making a dataset: from files, text, conversations or tokens.

use super::chat::{Conversation, Example, Message, Omissions, Template};
use super::dataset::{Builder, Origin};
use super::documents::Documents;
use super::options::Settled;
use super::pairs::RowKind;
use super::reading::Piece;
use super::rounds::map_in_rounds;
use super::sources::{Kind, Sources};
use super::{DataOptions, Dataset, Reading, Split, Tokenizer, version_1};
use crate::Result;
use crate::error::{ensure, error};
use crate::progress::listed;
use std::path::Path;

fn mixed() -> crate::Error {
    error!(Input, "running text and chat examples cannot be mixed in one run; train on one kind, then the other")
}

impl Dataset {
    /// The tokens of one document.
    pub fn from_text(text: &str, tokenizer: &Tokenizer) -> Result<Self> {
        let (mut builder, mut documents) = (Builder::default(), Documents::new(tokenizer, false, false));
        builder.add_tokens(tokenizer.vocabulary(), |emit| {
            documents.push(text, true, emit)?;
            documents.encode(true, emit)
        })?;
        Ok(builder.finish(Origin::default()))
    }

    /// Conversations, laid out by the tokenizer's chat template. Only the assistant's replies are learned.
    pub fn from_conversations(conversations: &[impl AsRef<[Message]>], tokenizer: &Tokenizer) -> Result<Self> {
        let (mut builder, settled) = (Builder::default(), settle(&Settled::default(), Some(tokenizer)));
        let template = Template::as_settled(tokenizer, false, &settled)?;
        builder.add_rows(|add| {
            conversations.iter().enumerate().try_for_each(|(index, messages)| {
                let marked =
                    Conversation::checked(messages.as_ref()).and_then(|conversation| template.mark(conversation));
                add(&marked.map_err(|error| error.within(format_args!("conversation {}", index + 1)))?.0)
            })
        })?;
        Ok(builder.finish(Origin { layout: Some(template.layout(false)), settled, ..Origin::default() }))
    }

    /// Examples that are tokens already, each token with whether it is to be learned. The first of each never is.
    pub fn from_examples(examples: &[impl AsRef<[(u32, bool)]>]) -> Result<Self> {
        let (mut builder, example) =
            (Builder::default(), |tokens: &[_]| Example { tokens: tokens.to_vec(), is_cut: false });
        builder.add_rows(|add| examples.iter().try_for_each(|tokens| add(&[example(tokens.as_ref())])))?;
        Ok(builder.finish(Origin::default()))
    }

    /// Reads text, JSON, CSV, Parquet and token files, gzipped or not, folders of those, `-` for standard input,
    /// `hf:OWNER/NAME`, `tales` or `tinyshakespeare`. Only text needs a tokenizer. Of a folder with training and test
    /// files, it reads the former.
    ///
    /// Records of messages, or of a prompt and a reply, are examples, of which only the replies are learned.
    /// Those with a chosen and a rejected reply are preferences, which train by DPO.
    /// Anything else is running text, with the end token between documents.
    pub fn load(paths: &[impl AsRef<Path>], tokenizer: Option<&Tokenizer>, options: &DataOptions) -> Result<Self> {
        let files = (paths.iter().map(|path| path.as_ref().to_owned()).collect(), options.clone());
        let mut data = Self::read(&Sources::find(paths, Split::Training, options)?, tokenizer)?;
        data.files = Some(files.into());
        Ok(data)
    }

    pub(crate) fn read(sources: &Sources, tokenizer: Option<&Tokenizer>) -> Result<Self> {
        if let (Some(characters), Some(tokenizer)) = (sources.nanogpt_characters()?, tokenizer) {
            let same = tokenizer.is_by_character()
                && (0..).zip(characters).all(|(id, c)| tokenizer.token_text(id) == Some(c.into()));
            ensure!(
                same,
                Input,
                "meta.pkl says that these tokens are nanoGPT's characters, which this model does not use; give it the text instead"
            );
        }
        let (mut builder, options) = (Builder::default(), &sources.options);
        let mut origin = Origin { settled: settle(&options.settled, tokenizer), ..Origin::default() };
        let for_conversations = tokenizer.filter(|_| sources.holds_conversations());
        sources.reading.take();
        let markers = match for_conversations {
            Some(tokenizer) => add_conversations(&mut builder, sources, tokenizer, &mut origin)?,
            None => add_text(&mut builder, sources, tokenizer)?,
        };
        origin.reading = sources.reading.take();
        review(&origin.reading, options, for_conversations.is_some())?;
        if markers > 0 {
            options.progress.notice(&format!("The text spells out a special token, such as the end token, {markers} times; each is read as that token. --literal-special-tokens reads them as text."));
        }
        let data = builder.finish(origin);
        let is_small = |tokenizer: &Tokenizer| data.check_vocabulary(tokenizer.vocabulary() / 50).is_ok();
        if sources.has_token_files() && data.len() >= 1000 && tokenizer.is_some_and(is_small) {
            options.progress.notice(&format!("The largest token in the data is {}, far below the model's vocabulary: was it made with another tokenizer?", data.largest_token()));
        }
        Ok(data)
    }
}

fn settle(so_far: &Settled, tokenizer: Option<&Tokenizer>) -> Settled {
    let context = tokenizer.and_then(|tokenizer| tokenizer.context);
    Settled {
        date: Some(so_far.clone().fix_date().to_owned()),
        longest_prompt: so_far.longest_prompt.into_iter().chain(context).min(),
        without_template: so_far.without_template
            || tokenizer.is_none_or(|tokenizer| tokenizer.chat_template.is_none()),
        pairs: so_far.pairs,
        is_version_1: so_far.is_version_1,
    }
}

/// Says what was skipped, and refuses flags that had no effect.
pub(super) fn review(reading: &Reading, options: &DataOptions, has_conversations: bool) -> Result<()> {
    if let Some(first) = reading.problems.first() {
        ensure!(
            reading.skipped < reading.rows,
            Input,
            "none of {} rows can be read; the first is {first}",
            reading.rows
        );
        let (skipped, rows) = (reading.skipped, reading.rows);
        options.progress.notice(&format!("Skipped {skipped} bad rows of {rows}; the first is {first}."));
    }
    let is_for_chat = options.system.is_some() || options.reply_field.is_some() || !options.prompt_fields.is_empty();
    ensure!(
        has_conversations || !is_for_chat || reading.rows == 0,
        Usage,
        "--system, --prompt-field and --reply-field apply to conversations, and this data is running text; for a table or JSON under another name, add --data-format"
    );
    let missing: Vec<_> = options.prompt_fields.iter().filter(|name| !reading.prompt_fields.contains(*name)).collect();
    ensure!(
        missing.is_empty() || reading.rows == 0,
        Input,
        "no row has the field {}, which --prompt-field names",
        listed(missing)
    );
    if reading.has_passed_over_pairs {
        options
            .progress
            .notice("The rows have chosen and rejected replies too. To train on those, add --dpo-beta 0.1.");
    }
    if let Some(flags) = &reading.flags_for_pair {
        options.progress.notice(&format!("Each row's `text` is learned whole. To learn only its reply, add {flags}."));
    }
    Ok(())
}

/// Adds the files' conversations, and returns how often they spell out a special token.
fn add_conversations(
    builder: &mut Builder,
    sources: &Sources,
    tokenizer: &Tokenizer,
    origin: &mut Origin,
) -> Result<u64> {
    let (literal, is_version_1) = (sources.options.literal_special_tokens, origin.settled.is_version_1);
    let template = Template::as_settled(tokenizer, literal, &origin.settled)?;
    let older = is_version_1.then(|| version_1::Template::new(tokenizer, literal)).transpose()?;
    let mark = |conversation: Conversation| {
        let count = |content: minijinja::Value| tokenizer.specials_in(content.as_str().unwrap_or_default()).count();
        let markers = if literal { 0 } else { conversation.contents().map(count).sum() };
        let marked = match &older {
            Some(older) => {
                older.mark(&conversation).map(|tokens| (vec![Example { tokens, is_cut: false }], Omissions::default()))
            }
            None => template.mark_both(conversation),
        };
        marked.map(|(examples, omissions)| (examples, omissions, markers as u64))
    };

    let (mut all_markers, mut all_omissions, mut is_all_bare) = (0, Omissions::default(), true);
    let mut first_kind = None;
    builder.add_rows(|add| {
        let read = |push: &mut dyn FnMut((Conversation, _), usize) -> Result<()>| {
            sources.read(&sources.list, "Tokenising", &mut |piece| match piece {
                Piece::Conversation(conversation, place) => {
                    is_all_bare &= conversation.is_bare;
                    let bytes = conversation.bytes();
                    push((conversation, place), bytes)
                }
                Piece::Text("", _) => Ok(()),
                _ => Err(mixed()),
            })
        };
        map_in_rounds(
            read,
            |(conversation, _)| mark(conversation.clone()),
            |(conversation, place), marked| match marked
                .and_then(|marked| RowKind::check(&conversation, &mut first_kind).map(|()| marked))
            {
                Ok((examples, omissions, markers)) => {
                    all_omissions.add(omissions);
                    all_markers += markers;
                    add(&examples)
                }
                Err(problem) => sources.bad_row(place, problem),
            },
        )
    })?;
    builder.has_pairs = first_kind.is_some_and(|kind| kind != RowKind::Example);
    all_omissions.notices().for_each(|notice| sources.options.progress.notice(&notice));
    origin.layout = (!is_version_1).then(|| template.layout(is_all_bare));
    Ok(all_markers)
}

/// Adds running text and token files, and returns how often the text spells out the end token.
fn add_text(builder: &mut Builder, sources: &Sources, tokenizer: Option<&Tokenizer>) -> Result<u64> {
    let literal = tokenizer.filter(|_| sources.options.literal_special_tokens).map(Tokenizer::literal);
    let mut markers = 0;
    for group in sources.list.chunk_by(|a, b| a.kind != Kind::Tokens && b.kind != Kind::Tokens) {
        if group[0].kind == Kind::Tokens {
            sources.reading.borrow_mut().add_file("token file", "tokens");
            builder.add_token_file(&group[0])?;
            continue;
        }
        let tokenizer = literal.as_ref().or(tokenizer).ok_or_else(|| {
            error!(Input, "{} is text, and the model has no tokenizer; add its tokenizer.json", group[0].name)
        })?;
        let mut documents = Documents::new(tokenizer, !builder.is_empty(), sources.options.settled.is_version_1);
        builder.add_tokens(tokenizer.vocabulary(), |emit| {
            sources.read(group, "Tokenising", &mut |piece| match piece {
                Piece::Text(text, starts) => documents.push(text, starts, emit),
                Piece::Conversation(_, place) | Piece::MultipleChoice(_, place) => Err(mixed().within(place)),
            })?;
            documents.encode(true, emit)
        })?;
        markers += documents.markers;
    }
    Ok(markers)
}
