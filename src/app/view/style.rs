//! The look, and the small widgets that the steps share.

use eframe::egui::{self, Color32, CornerRadius, Id, Pos2, Response, RichText, Theme, Ui, vec2};

/// They read well on both themes, and apart under the common kinds of colour blindness.
pub(super) const COLOURS: [Color32; 6] = [
    Color32::from_rgb(0x3b, 0x82, 0xf6),
    Color32::from_rgb(0xf0, 0x8c, 0x1a),
    Color32::from_rgb(0x10, 0xa9, 0x81),
    Color32::from_rgb(0xc0, 0x62, 0xd8),
    Color32::from_rgb(0xe5, 0x48, 0x5d),
    Color32::from_rgb(0x7c, 0x8a, 0x9e),
];

/// A click so soon after another, and so near it, is the second of a double click. In seconds and points.
const DOUBLE_CLICK: (f64, f32) = (0.7, 16.0);

pub(super) fn colour(index: usize) -> Color32 {
    COLOURS[index % COLOURS.len()]
}

pub(super) fn install(ctx: &egui::Context) {
    // What is chosen is only tinted, so that full blue marks the buttons that act.
    let themes = [
        (Theme::Dark, [0x11_14_1a, 0x1b_20_29, 0x2b_32_3f, 0xd5_db_e5, 0x24_40_6e, 0xdb_e9_ff]),
        (Theme::Light, [0xf0_f2_f6, 0xff_ff_ff, 0xe3_e7_ee, 0x22_29_35, 0xc2_d9_ff, 0x0f_3a_8c]),
    ];
    for (theme, colours) in themes {
        let [page, card, control, text, chosen, chosen_text] =
            colours.map(u32::to_be_bytes).map(|[_, r, g, b]| Color32::from_rgb(r, g, b));
        ctx.style_mut_of(theme, |style| {
            (style.spacing.item_spacing, style.spacing.button_padding, style.spacing.interact_size.y) =
                (vec2(8.0, 8.0), vec2(10.0, 4.0), 24.0);
            let visuals = &mut style.visuals;
            (visuals.panel_fill, visuals.window_fill, visuals.faint_bg_color, visuals.extreme_bg_color) =
                (page, card, card, page);
            (visuals.selection.bg_fill, visuals.selection.stroke.color) = (chosen, chosen_text);
            visuals.weak_text_alpha = 0.72;
            let [warning, error] = if theme == Theme::Dark {
                [COLOURS[1], Color32::from_rgb(0xff, 0x7b, 0x88)]
            } else {
                [Color32::from_rgb(0xa8, 0x57, 0x00), Color32::from_rgb(0xc4, 0x25, 0x3c)]
            };
            (visuals.warn_fg_color, visuals.error_fg_color) = (warning, error);
            let widgets = &mut visuals.widgets;
            (widgets.inactive.bg_fill, widgets.inactive.weak_bg_fill, widgets.noninteractive.bg_stroke.color) =
                (control, control, control);
            (widgets.inactive.fg_stroke.color, widgets.noninteractive.fg_stroke.color) = (text, text);
            for widget in [&mut widgets.inactive, &mut widgets.hovered, &mut widgets.active, &mut widgets.open] {
                widget.corner_radius = CornerRadius::same(6);
            }
        });
    }
}

/// Under a finger, a drag scrolls: it neither selects text nor moves a plot.
pub(super) fn suit_touch(ui: &mut Ui, is_touched: bool) {
    let style = ui.style_mut();
    style.interaction.selectable_labels = !is_touched;
    style.spacing.interact_size.y = if is_touched { 30.0 } else { 24.0 };
}

pub(super) fn is_touched(ui: &Ui) -> bool {
    !ui.style().interaction.selectable_labels
}

/// Whether a button that acts was clicked. A double click counts once, though another button may have come in its place.
pub(super) fn pressed(button: Response) -> bool {
    let Some(at) = button.interact_pointer_pos().filter(|_| button.clicked()) else { return button.clicked() };
    let (now, id) = (button.ctx.input(|input| input.time), Id::unique("last click"));
    let last = button.ctx.data_mut(|data| data.get_temp::<(f64, Pos2)>(id));
    let is_second =
        last.is_some_and(|(then, there)| now - then < DOUBLE_CLICK.0 && at.distance(there) < DOUBLE_CLICK.1);
    if !is_second {
        button.ctx.data_mut(|data| data.insert_temp(id, (now, at)));
    }
    !is_second
}

/// The last part of a path.
pub(super) fn short(name: &str) -> &str {
    name.rsplit(['/', '\\']).find(|part| !part.is_empty()).unwrap_or(name)
}

/// A panel as wide as the space allows.
pub(super) fn card<T>(ui: &mut Ui, contents: impl FnOnce(&mut Ui) -> T) -> T {
    let frame = egui::Frame::new().fill(ui.visuals().faint_bg_color).corner_radius(10).inner_margin(10);
    let filled = |ui: &mut Ui| {
        ui.set_width(ui.available_width());
        ui.vertical(contents).inner
    };
    frame.show(ui, filled).inner
}

pub(super) fn heading(ui: &mut Ui, text: &str) {
    ui.label(RichText::new(text).size(16.0).strong());
}

/// A number that stands out.
pub(super) fn figure(ui: &mut Ui, name: &str, value: &str) {
    ui.scope(|ui| {
        ui.spacing_mut().item_spacing.y = 0.0;
        caption(ui, name);
        ui.add(egui::Label::new(RichText::new(value).size(19.0).strong()).truncate());
    });
}

pub(super) fn warning(ui: &mut Ui, text: &str) {
    ui.colored_label(ui.visuals().warn_fg_color, text);
}

/// A name and its value, which wraps in what is left of the line.
pub(super) fn named<T>(ui: &mut Ui, (name, width): (&str, f32), value: impl FnOnce(&mut Ui) -> T) -> T {
    let row = |ui: &mut Ui| {
        ui.allocate_ui(vec2(width, 0.0), |ui| {
            ui.set_width(width);
            ui.add(egui::Label::new(RichText::new(name).weak()).truncate());
        });
        ui.vertical(value).inner
    };
    ui.horizontal_top(row).inner
}

/// One of a list of things to choose from, with a line about it.
pub(super) fn option(ui: &mut Ui, is_chosen: bool, name: &str, about: &str) -> bool {
    let is_one_line = ui.available_width() >= 520.0;
    let width = if is_one_line { 196.0 } else { ui.available_width() };
    let button = egui::Button::new(name).selected(is_chosen).min_size(vec2(width, 0.0)).truncate();
    let line = |ui: &mut Ui| {
        let is_clicked = ui.add(button).clicked();
        ui.add(egui::Label::new(RichText::new(about).size(12.0).weak()).wrap());
        is_clicked
    };
    if is_one_line {
        return ui.horizontal(line).inner;
    }
    ui.vertical(|ui| {
        ui.spacing_mut().item_spacing.y = 2.0;
        line(ui)
    })
    .inner
}

/// Rows under `headings`, each after what `start` draws for it. Where that would not fit, each row is a list.
pub(super) fn table(ui: &mut Ui, headings: &[String], rows: &[Vec<String>], mut start: impl FnMut(&mut Ui, usize)) {
    if rows.is_empty() || ui.available_width() < super::WIDE - 40.0 {
        for (index, cells) in rows.iter().enumerate() {
            ui.separator();
            ui.horizontal_wrapped(|ui| start(ui, index));
            ui.scope(|ui| {
                ui.spacing_mut().item_spacing.y = 2.0;
                headings
                    .iter()
                    .zip(cells)
                    .for_each(|(heading, cell)| _ = named(ui, (heading, 100.0), |ui| ui.label(cell)));
            });
        }
        return;
    }
    let grid = |ui: &mut Ui| {
        ui.label("");
        headings.iter().for_each(|heading| _ = caption(ui, heading));
        ui.end_row();
        for (index, cells) in rows.iter().enumerate() {
            ui.horizontal(|ui| start(ui, index));
            cells.iter().for_each(|cell| _ = ui.label(cell));
            ui.end_row();
        }
    };
    egui::ScrollArea::horizontal().show(ui, |ui| egui::Grid::new(headings).spacing([22.0, 6.0]).show(ui, grid));
}

pub(super) fn caption(ui: &mut Ui, text: impl Into<String>) -> egui::Id {
    ui.label(RichText::new(text).size(12.0).weak()).id
}

pub(super) fn primary(text: &str) -> egui::Button<'static> {
    egui::Button::new(RichText::new(text).color(Color32::WHITE)).fill(COLOURS[0]).min_size(vec2(76.0, 0.0))
}

/// `count` cells in as many equal columns of at least `least` points as fit.
pub(super) fn flow(ui: &mut Ui, count: usize, least: f32, mut cell: impl FnMut(&mut Ui, usize)) {
    let across = (1..=count)
        .rev()
        .find(|&across| count.is_multiple_of(across) && ui.available_width() / across as f32 >= least)
        .unwrap_or(1);
    for first in (0..count).step_by(across) {
        ui.columns(across, |columns| columns.iter_mut().zip(first..).for_each(|(ui, index)| cell(ui, index)));
    }
}

/// One of several values, as a row of buttons.
pub(super) fn choose<T: PartialEq + Copy>(ui: &mut Ui, value: &mut T, choices: &[(T, &str)]) {
    let gap = std::mem::replace(&mut ui.spacing_mut().item_spacing.x, 2.0);
    let row = |ui: &mut Ui| choices.iter().for_each(|&(choice, name)| _ = ui.selectable_value(value, choice, name));
    ui.horizontal(row);
    ui.spacing_mut().item_spacing.x = gap;
}

pub(super) fn duration(seconds: f64) -> String {
    match seconds.round() as u64 {
        seconds @ ..60 => format!("{seconds} s"),
        seconds @ ..3600 => format!("{} min {:02} s", seconds / 60, seconds % 60),
        seconds => format!("{} h {:02} min", seconds / 3600, seconds / 60 % 60),
    }
}
