# The Criteo Display Advertising Challenge: 13 counts and 26 hashed categories, with no time.
schema:
  label: label
  # The original files have no header.
  columns: [
    label, I1, I2, I3, I4, I5, I6, I7, I8, I9, I10, I11, I12, I13, C1, C2, C3, C4, C5, C6, C7,
    C8, C9, C10, C11, C12, C13, C14, C15, C16, C17, C18, C19, C20, C21, C22, C23, C24, C25, C26]
  fields:
    I1: numeric
    I2: numeric
    I3: numeric
    I4: numeric
    I5: numeric
    I6: numeric
    I7: numeric
    I8: numeric
    I9: numeric
    I10: numeric
    I11: numeric
    I12: numeric
    I13: numeric
    C1: categorical
    C2: categorical
    C3: categorical
    C4: categorical
    C5: categorical
    C6: categorical
    C7: categorical
    C8: categorical
    C9: categorical
    C10: categorical
    C11: categorical
    C12: categorical
    C13: categorical
    C14: categorical
    C15: categorical
    C16: categorical
    C17: categorical
    C18: categorical
    C19: categorical
    C20: categorical
    C21: categorical
    C22: categorical
    C23: categorical
    C24: categorical
    C25: categorical
    C26: categorical
