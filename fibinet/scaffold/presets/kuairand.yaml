# KuaiRand-Pure (Gao et al., CIKM 2022; CC BY-SA 4.0): short videos, with user and video tables.
schema:
  label: is_click
  time: {column: time_ms, format: epoch_ms, zone: Asia/Shanghai}
  user: user_id
  item: video_id
  files: log_standard_*
  fields:
    user_id: categorical
    video_id: categorical
    tab: categorical
    duration_ms: numeric
    hour: hour
    length: {kind: band, column: duration_ms, edges: [1, 20000, 60000, 120000], use: false}
  tables:
    users:
      files: user_features_*
      key: user_id
      fields:
        user_active_degree: categorical
        follow_user_num_range: categorical
        register_days_range: categorical
        onehot_feat0: categorical
        onehot_feat1: categorical
        onehot_feat6: categorical
        onehot_feat7: categorical
        onehot_feat11: categorical
    videos:
      files: video_features_basic_*
      key: video_id
      fields:
        author_id: categorical
        tag: multi
        main_tag: {kind: first, column: tag}
        upload_type: categorical
        music_type: categorical
        video_type: categorical
  # Known only after the impression, so they may feed history but never be fields.
  outcomes:
    long_view: mean
    play_time_ms: log_mean
  history:
    user:
      keys: [user_id]
      outcomes: [long_view, play_time_ms]
      smoothing: 5
      recency: true
      recent: {field: main_tag, length: 8}
    user_tab:
      keys: [user_id, tab]
      outcomes: [long_view, play_time_ms]
      smoothing: 5
      recency: true
    user_tag: {keys: [user_id, main_tag], outcomes: [play_time_ms], smoothing: 5}
    user_length: {keys: [user_id, length], outcomes: [play_time_ms], smoothing: 5}
    video: {keys: [video_id], outcomes: [long_view, play_time_ms]}
    video_tab: {keys: [video_id, tab], outcomes: [play_time_ms]}
    author: {keys: [author_id]}
    tab_length: {keys: [tab, length]}
    tab_tag: {keys: [tab, main_tag], half_life_days: 3}
