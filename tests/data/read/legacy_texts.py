"""Ordinary model-written texts, each with the code pages in which its language was usually saved."""

RUSSIAN = (
    "Утром мы открыли окно и увидели, что весь двор занесло снегом. Дети сразу побежали за санками.\n"
    "Бабушка поставила чайник и достала из шкафа банку вишнёвого варенья.\n"
)
JAPANESE = (
    "朝、窓を開けると、庭は雪で真っ白でした。子どもたちはすぐに外へ走っていきました。\n"
    "祖母はお湯を沸かして、お茶を入れてくれました。\n"
)
POLISH = (
    "Rano otworzyliśmy okno i zobaczyliśmy, że całe podwórko zasypał śnieg. Dzieci od razu pobiegły po sanki.\n"
    "Babcia nastawiła wodę na herbatę i wyjęła z szafki słoik wiśniowych konfitur, które są jej dumą.\n"
)
GREEK = (
    "Το πρωί ανοίξαμε το παράθυρο και είδαμε ότι όλη η αυλή ήταν γεμάτη χιόνι. Τα παιδιά έτρεξαν αμέσως έξω.\n"
    "Η γιαγιά έβαλε νερό για τσάι και έβγαλε από το ντουλάπι ένα βάζο γλυκό κεράσι.\n"
)
FRENCH = (
    "Ce matin, nous avons ouvert la fenêtre et découvert que la cour était enneigée. Les élèves sont déjà dehors.\n"
    "Grand-mère a préparé du thé et a posé près de la théière un gâteau à la crème.\n"
)
TEXTS = [
    ("cp1250", POLISH),
    ("iso8859-2", POLISH),
    (
        "cp1250",
        "Ráno jsme otevřeli okno a viděli, že celý dvůr zapadal sněhem. Děti hned běžely pro sáňky.\n"
        "Babička postavila vodu na čaj a vyndala ze skříně sklenici višňové marmelády.\n",
    ),
    (
        "cp1250",
        "Reggel kinyitottuk az ablakot, és láttuk, hogy az egész udvart belepte a hó. A gyerekek szánkóért futottak.\n"
        "Nagymama teát főzött, és elővett a szekrényből egy üveg sűrű meggylekvárt.\n",
    ),
    ("cp1251", RUSSIAN),
    ("koi8-r", RUSSIAN),
    ("cp866", RUSSIAN),
    ("iso8859-5", RUSSIAN),
    (
        "cp1251",
        "Уранці ми відчинили вікно й побачили, що все подвір'я замело снігом. Діти одразу побігли по санчата.\n"
        "Бабуся поставила чайник і дістала з шафи своє вишневе варення.\n",
    ),
    ("cp1252", FRENCH),
    ("mac-roman", FRENCH),
    (
        "cp1252",
        "Am Morgen öffneten wir das Fenster und sahen, daß der ganze Hof weiß war. Die Kinder stürmten hinaus.\n"
        "Großmutter kochte Tee und holte für die Gäste ein Glas süße Kirschen aus der Küche.\n",
    ),
    (
        "cp1252",
        "Por la mañana abrimos la ventana y vimos que el jardín estaba nevado. ¡Qué alegría para los niños!\n"
        "La abuela preparó té y sacó del armario un frasco de almíbar. ¿Quién quiere más?\n",
    ),
    (
        "cp1252",
        "De manhã abrimos a janela e vimos que o pátio estava coberto de neve. As crianças não quiseram esperar.\n"
        "A avó fez chá e pôs na mesa pão, maçãs e um doce de limão.\n",
    ),
    ("cp1252", "“It’s snowing,” she said – and the children didn’t wait. The café sold out of cocoa at £2 a cup.\n"),
    ("cp1253", GREEK),
    ("iso8859-7", GREEK),
    (
        "cp1254",
        "Sabah pencereyi açtık ve bütün bahçenin karla kaplandığını gördük. Çocuklar hemen dışarı koştu.\n"
        "Büyükannem çay demledi ve dolaptan bir kavanoz vişne reçeli çıkardı.\n",
    ),
    (
        "cp1255",
        "בבוקר פתחנו את החלון וראינו שכל החצר מכוסה בשלג. הילדים רצו מיד החוצה.\n"
        "סבתא הכינה תה והוציאה מהארון צנצנת של ריבת דובדבנים.\n",
    ),
    (
        "cp1256",
        "في الصباح فتحنا النافذة ورأينا أن الثلج قد غطى الحديقة كلها. خرج الأطفال مسرعين.\n"
        "أعدت جدتي الشاي وأخرجت من الخزانة علبة من مربى الكرز.\n",
    ),
    (
        "cp1257",
        "Ryte atidarėme langą ir pamatėme, kad visą kiemą užklojo sniegas. Vaikai iškart nubėgo rogučių.\n"
        "Močiutė užkaitė arbatą ir išėmė iš spintelės stiklainį vyšnių uogienės.\n",
    ),
    ("cp874", "ตอนเช้าเราเปิดหน้าต่างและเห็นว่าฝนตกทั่วทั้งสวน เด็กๆ วิ่งออกไปเล่นทันที\nคุณยายต้มน้ำชงชาและหยิบขนมออกมาจากตู้\n"),
    ("shift_jis", JAPANESE),
    ("euc-jp", JAPANESE),
    (
        "gbk",
        "早上我们打开窗户，看见整个院子都被雪盖住了。孩子们马上跑到外面去玩。\n奶奶烧了一壶水，又从柜子里拿出一罐樱桃酱。\n",
    ),
    (
        "big5",
        "早上我們打開窗戶，看見整個院子都被雪蓋住了。孩子們馬上跑到外面去玩。\n奶奶燒了一壺水，又從櫃子裡拿出一罐櫻桃醬。\n",
    ),
    (
        "euc-kr",
        "아침에 창문을 열어 보니 마당이 온통 눈으로 덮여 있었다. 아이들은 곧바로 밖으로 뛰어나갔다.\n"
        "할머니는 물을 끓여 차를 만들어 주셨다.\n",
    ),
]
