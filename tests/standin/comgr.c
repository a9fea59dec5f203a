/* Takes the place of the library that HIP opens by name. Only its being loaded matters. */
extern const int standin_comgr;
const int standin_comgr = 3;
